# Each NAME_test.c is a suite. Status 77 means that it was skipped; scripts/test then shows the reason.
add_custom_target(suites DEPENDS cliq_command)

add_library(test_support OBJECT support/harness.c support/norm.c support/program.c support/ranks.c support/reference.c
            support/runner.c)
target_include_directories(test_support PUBLIC . ${PROJECT_SOURCE_DIR}/include)
target_link_libraries(test_support PUBLIC m ${CMAKE_DL_LIBS})

function(add_suite name label)
  add_test(NAME ${name} COMMAND ${ARGN})
  set_tests_properties(${name} PROPERTIES SKIP_RETURN_CODE 77 TIMEOUT 900 LABELS ${label})
endfunction()

function(add_test_program target source)
  add_executable(${target} ${source})
  set_target_properties(${target} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
  target_link_libraries(${target} PRIVATE test_support ${ARGN})
  add_dependencies(suites ${target})
endfunction()

function(add_c_suite name label source)
  add_test_program(${name}_test ${source} ${ARGN})
  add_suite(${name} ${label} ${name}_test)
endfunction()

function(add_skipped_suite name label reason)
  add_suite(${name} ${label} sh -c "echo SKIPPED: ${reason} && exit 77")
endfunction()

# Sets `names` to the NAME of each NAME_test.c in a folder.
function(find_suites names folder)
  file(GLOB sources CONFIGURE_DEPENDS ${folder}/*_test.c)
  list(TRANSFORM sources REPLACE ".*/(.*)_test\\.c$" "\\1")
  set(${names} ${sources} PARENT_SCOPE)
endfunction()

foreach(name allreduce argument collective descriptor family fault message norm request window)
  add_c_suite(${name} host ${name}_test.c cliq)
endforeach()
foreach(name reduce schedule settings setup ticket)
  add_c_suite(${name} host ${name}_test.c cliq_internals)
endforeach()

# Each suite in gpu/ runs on a real GPU and on the stand-in, and is linked with that folder's other C files.
find_suites(gpu_suites gpu)
file(GLOB gpu_support_sources CONFIGURE_DEPENDS gpu/*.c)
list(FILTER gpu_support_sources EXCLUDE REGEX "_test\\.c$")
if(CLIQ_HAS_CUDA)
  find_library(cuda_runtime cudart_static HINTS ${CMAKE_CUDA_IMPLICIT_LINK_DIRECTORIES} REQUIRED)
  add_library(gpu_test_support OBJECT ${gpu_support_sources})
  target_include_directories(gpu_test_support SYSTEM PUBLIC ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
  target_link_libraries(gpu_test_support PUBLIC test_support cliq ${cuda_runtime} rt)
endif()
foreach(name IN LISTS gpu_suites)
  if(CLIQ_HAS_CUDA)
    add_c_suite(gpu_${name} gpu gpu/${name}_test.c gpu_test_support)
  else()
    add_skipped_suite(gpu_${name} gpu "cliq was built without CUDA")
  endif()
endforeach()
if(CLIQ_HAS_CUDA AND CMAKE_CUDA_COMPILER_VERSION VERSION_GREATER_EQUAL 12.4
   AND CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64)
  add_subdirectory(stand_in)
else()
  add_skipped_suite(stand_in stand-in "the stand-in driver needs x86-64 and a build with CUDA 12.4 or later")
endif()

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

function(add_launcher_suite name class)
  add_suite(launch_${name} launchers ${here}/with-tools ${ARGN} ${python} ${here}/launcher_test.py
            ${PROJECT_BINARY_DIR} ${class})
endfunction()
add_c_suite(adopt host adopt_test.c cliq)

# The same programs between network namespaces that stand for hosts, and over TCP on one host.
add_test_program(network_test network_test.c cliq)
add_test_program(rendezvous_test rendezvous_test.c cliq_internals)
function(add_suite_on_hosts name layout program)
  add_suite(hosts_${name} network ${here}/with-tools /usr/sbin/ip unshare nsenter -- ${here}/on-hosts ${layout}
            ${CMAKE_CURRENT_BINARY_DIR}/${program}_test ${ARGN})
endfunction()
add_suite_on_hosts(2x2 halves network)
add_suite_on_hosts(3+1 last-apart network)
add_suite_on_hosts(ipv6 in-turn-ipv6 network random_programs hosts_windows)
add_suite_on_hosts(rendezvous halves rendezvous)
add_suite_on_hosts(messages_2x2 halves message)
add_suite_on_hosts(messages_3+1 last-apart message threads killed)
foreach(name network request)
  add_suite(tcp_${name} network env CLIQ_LINKS=tcp ${CMAKE_CURRENT_BINARY_DIR}/${name}_test)
endforeach()

add_launcher_suite(plain Plain)
add_launcher_suite(openmpi OpenMpi mpirun.openmpi mpicc.openmpi mpicxx.openmpi g++)
add_launcher_suite(mpich Mpich mpirun.mpich mpicc.mpich mpicxx.mpich g++)
set(slurm /usr/sbin/munged /usr/sbin/slurmctld /usr/sbin/slurmd srun)
add_launcher_suite(slurm Slurm ${slurm} mpirun.openmpi mpirun.mpich mpicc.mpich)
add_launcher_suite(torchrun Torchrun ${CMAKE_CURRENT_BINARY_DIR}/torchrun ${slurm} mpirun.mpich)

include(gpu/extra.cmake OPTIONAL)
include(nccl/suites.cmake OPTIONAL)
include(python/suites.cmake OPTIONAL)
include(faults/suites.cmake OPTIONAL)
