cmake_minimum_required(VERSION 3.18)
project(cliq VERSION 0.1.0 LANGUAGES C)

option(CLIQ_CUDA "Build the GPU paths if nvcc is found" ON)
option(CLIQ_WERROR "Treat warnings as errors" OFF)
set(CLIQ_CUDA_ARCHS "80;90" CACHE STRING "GPU architectures, or native; newer GPUs run the last one's PTX")
set(CLIQ_SANITIZE "" CACHE STRING "What to pass to -fsanitize=")

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_C_FLAGS_RELEASE "-O2")
set(CMAKE_C_STANDARD 11)
set(CMAKE_C_EXTENSIONS OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
set(CMAKE_ARCHIVE_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
set(CMAKE_BUILD_RPATH_USE_ORIGIN ON)

find_package(Threads REQUIRED)
include(cmake/cuda.cmake)

# Fused multiply-add would change the bits of a reduction from one processor to the next.
set(c_options -Wall -Wextra -Wshadow -Wconversion -Wstrict-prototypes -Wmissing-prototypes -Wvla
    -Wno-missing-field-initializers -ffp-contract=off $<$<BOOL:${CLIQ_WERROR}>:-Werror>)
if(CLIQ_SANITIZE)
  list(APPEND c_options -g -O1 -fsanitize=${CLIQ_SANITIZE} -fno-sanitize-recover=all -fno-omit-frame-pointer)
  if(CLIQ_SANITIZE MATCHES thread AND CMAKE_C_COMPILER_ID STREQUAL GNU)
    list(APPEND c_options -Wno-tsan) # it cannot see fences, which here order only sleeping and waking
  endif()
  add_link_options(-fsanitize=${CLIQ_SANITIZE})
endif()
add_compile_options("$<$<COMPILE_LANGUAGE:C>:${c_options}>")
add_compile_definitions($<$<COMPILE_LANGUAGE:C>:_GNU_SOURCE>)

add_subdirectory(src)
add_subdirectory(tools)
add_subdirectory(examples)
enable_testing()
add_subdirectory(tests EXCLUDE_FROM_ALL)
