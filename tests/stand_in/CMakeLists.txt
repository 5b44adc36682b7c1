# The stand-in driver (see stand_in.h), and the suites that run on it.
enable_language(CXX)
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_FLAGS_RELEASE "-O2")
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})

# For code that is compiled as kernels are. Line tables let a fault be traced to its source.
add_library(stand_in_kernel_options INTERFACE)
target_include_directories(stand_in_kernel_options INTERFACE .. ${PROJECT_SOURCE_DIR}/src ${PROJECT_SOURCE_DIR}/include)
target_compile_definitions(stand_in_kernel_options INTERFACE CQ_PLATFORM_HEADER="stand_in/driver/platform_host.cuh")
target_compile_options(stand_in_kernel_options INTERFACE -g1 -mf16c -ffp-contract=off -fno-strict-aliasing
                       -fno-exceptions -fvisibility=hidden -fsanitize=alignment -fsanitize-undefined-trap-on-error
                       -Wno-unknown-pragmas $<$<BOOL:${CLIQ_WERROR}>:-Werror>)
file(GLOB sources CONFIGURE_DEPENDS driver/kernels.cpp *_kernels.cpp)
add_library(stand_in_kernels OBJECT ${sources})
target_link_libraries(stand_in_kernels PRIVATE stand_in_kernel_options)
if(CMAKE_CXX_COMPILER_ID STREQUAL GNU) # see driver/watched.c
  target_compile_options(stand_in_kernels PRIVATE -fsanitize=kernel-address)
endif()

file(GLOB sources CONFIGURE_DEPENDS driver/*.c)
add_library(stand_in SHARED ${sources} $<TARGET_OBJECTS:stand_in_kernels>)
set_target_properties(stand_in PROPERTIES OUTPUT_NAME cuda SOVERSION 1 C_VISIBILITY_PRESET hidden LINKER_LANGUAGE C)
target_compile_options(stand_in PRIVATE -g -fno-sanitize=all) # sanitizers cannot follow its stacks
target_include_directories(stand_in PUBLIC ..)
target_include_directories(stand_in SYSTEM PUBLIC ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
target_compile_definitions(stand_in INTERFACE STAND_IN)
target_link_libraries(stand_in PRIVATE Threads::Threads m ${CMAKE_DL_LIBS})
target_link_options(stand_in PRIVATE -Wl,-z,now,-z,nodelete,-z,defs,-Bsymbolic)

# Linked into each program, so that cliq finds it by name even without LD_LIBRARY_PATH.
add_library(stand_in_nvml SHARED nvml.c)
set_target_properties(stand_in_nvml PROPERTIES OUTPUT_NAME nvidia-ml SOVERSION 1)
target_include_directories(stand_in_nvml PRIVATE ..)
target_link_options(stand_in_nvml INTERFACE -Wl,--no-as-needed)

add_library(stand_in_support OBJECT ${gpu_support_sources} direct.c)
target_link_libraries(stand_in_support PUBLIC test_support cliq stand_in stand_in_nvml)

function(add_stand_in_program name source)
  add_test_program(stand_in_${name}_test ${source} stand_in_support)
  set_target_properties(stand_in_${name}_test PROPERTIES OUTPUT_NAME ${name}_test)
endfunction()

# The further arguments are its environment.
function(add_stand_in_suite suite program)
  add_suite(stand_in_${suite} stand-in stand_in_${program}_test)
  set(environment LD_LIBRARY_PATH=$<TARGET_FILE_DIR:stand_in> ${ARGN})
  set_tests_properties(stand_in_${suite} PROPERTIES ENVIRONMENT "${environment}")
endfunction()

foreach(name IN LISTS gpu_suites)
  add_stand_in_program(${name} ../gpu/${name}_test.c)
  # NVSHMEM, once started, keeps what it has until the process ends.
  set(leaks STAND_IN_CHECK_LEAKS=$<NOT:$<STREQUAL:${name},nvshmem>>)
  add_stand_in_suite(${name}_one_gpu ${name} ${leaks})
  add_stand_in_suite(${name}_multicast ${name} ${leaks} STAND_IN_DEVICES=8 STAND_IN_MULTICAST=1)
endforeach()
# Some ranks share a GPU and others do not.
add_stand_in_suite(collective_mixed collective STAND_IN_CHECK_LEAKS=1 STAND_IN_DEVICES=2)
add_stand_in_suite(collective_no_peers collective STAND_IN_CHECK_LEAKS=1 STAND_IN_DEVICES=2 STAND_IN_PEER_ACCESS=0)
foreach(name collective message)
  add_stand_in_suite(${name}_tcp ${name} STAND_IN_CHECK_LEAKS=1 CLIQ_LINKS=tcp)
endforeach()

find_suites(own_suites .)
foreach(name IN LISTS own_suites)
  add_stand_in_program(${name} ${name}_test.c)
  add_stand_in_suite(${name} ${name})
endforeach()
