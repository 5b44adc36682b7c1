# Each NAME_test.c is a suite. Status 77 means that it was skipped; scripts/test then shows the reason.
add_custom_target(suites DEPENDS cliq_command)

add_library(test_support OBJECT support/harness.c support/program.c support/ranks.c support/reference.c
            support/runner.c)
target_include_directories(test_support PUBLIC . ${PROJECT_SOURCE_DIR}/include)
target_link_libraries(test_support PUBLIC m ${CMAKE_DL_LIBS})

function(add_suite name label)
  add_test(NAME ${name} COMMAND ${ARGN})
  set_tests_properties(${name} PROPERTIES SKIP_RETURN_CODE 77 TIMEOUT 900 LABELS ${label})
endfunction()

function(add_c_suite name label source)
  add_executable(${name}_test ${source})
  set_target_properties(${name}_test PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
  target_link_libraries(${name}_test PRIVATE test_support ${ARGN})
  add_dependencies(suites ${name}_test)
  add_suite(${name} ${label} ${name}_test)
endfunction()

foreach(name allreduce argument collective descriptor family fault message request window)
  add_c_suite(${name} host ${name}_test.c cliq)
endforeach()
foreach(name reduce settings setup ticket)
  add_c_suite(${name} host ${name}_test.c cliq_internals)
endforeach()

if(CLIQ_HAS_CUDA)
  find_library(cuda_runtime cudart_static HINTS ${CMAKE_CUDA_IMPLICIT_LINK_DIRECTORIES} REQUIRED)
  add_library(gpu_test_support OBJECT gpu/support.c)
  target_include_directories(gpu_test_support SYSTEM PUBLIC ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
  target_link_libraries(gpu_test_support PUBLIC test_support cliq ${cuda_runtime} rt)
endif()
foreach(name allreduce fault window)
  if(CLIQ_HAS_CUDA)
    add_c_suite(gpu_${name} gpu gpu/${name}_test.c gpu_test_support)
  else()
    add_suite(gpu_${name} gpu sh -c "echo SKIPPED: cliq was built without CUDA && exit 77")
  endif()
endforeach()

add_executable(actor support/actor.c)
set_target_properties(actor PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
target_link_libraries(actor PRIVATE cliq)
add_library(wrong_peer MODULE support/wrong_peer.c)
set_target_properties(wrong_peer PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
target_include_directories(wrong_peer PRIVATE ${PROJECT_SOURCE_DIR}/tools ${PROJECT_SOURCE_DIR}/include)
add_dependencies(suites actor wrong_peer examples)

set(here ${CMAKE_CURRENT_SOURCE_DIR})
set(python python3 -- python3 -B)
add_suite(run host ${here}/with-tools ${python} ${here}/run_test.py ${PROJECT_BINARY_DIR})
add_suite(programs host ${here}/with-tools g++ ${python} ${here}/programs_test.py ${PROJECT_BINARY_DIR} OnHost)
add_suite(gpu_programs gpu ${here}/with-tools ${python} ${here}/programs_test.py ${PROJECT_BINARY_DIR} OnGpu)
add_suite(neon emulated ${here}/with-tools aarch64-linux-gnu-gcc qemu-aarch64 --
          ${here}/neon_test.sh ${PROJECT_SOURCE_DIR} ${PROJECT_BINARY_DIR}/aarch64)
add_suite(mpi_twin peers ${here}/with-tools mpicc.openmpi mpirun.openmpi --
          ${here}/mpi_twin_test.sh ${PROJECT_SOURCE_DIR} ${PROJECT_BINARY_DIR})
