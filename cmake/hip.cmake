# Adds the paths for AMD GPUs to the library, if CLIQ_HIP asks. Sets cliq_hip_flags for every HIP compilation.
set(device ${PROJECT_SOURCE_DIR}/src/device)
if(NOT CLIQ_HIP)
  target_sources(cliq_objects PRIVATE ${device}/no_hip.c)
  return()
endif()
find_program(CLIQ_HIPCC hipcc HINTS ENV ROCM_PATH PATHS /opt/rocm PATH_SUFFIXES bin)
find_path(CLIQ_HIP_INCLUDE hip/hip_runtime_api.h HINTS ENV ROCM_PATH PATHS /opt/rocm PATH_SUFFIXES include)
if(NOT CLIQ_HIPCC OR NOT CLIQ_HIP_INCLUDE)
  message(FATAL_ERROR "cliq: HIP=ON needs hipcc and HIP's headers; install them, or set ROCM_PATH")
endif()

string(REGEX REPLACE "[ ,]+" ";" cliq_hip_flags "${CLIQ_HIP_ARCHS}")
list(TRANSFORM cliq_hip_flags PREPEND --offload-arch=)
list(APPEND cliq_hip_flags -std=c++17 -Wall -Wextra -Wno-missing-field-initializers)
if(CLIQ_WERROR)
  list(APPEND cliq_hip_flags -Werror)
endif()

set(image ${PROJECT_BINARY_DIR}/kernels.hipfb)
file(GLOB kernel_sources CONFIGURE_DEPENDS ${device}/kernels/*)
add_custom_command(
  OUTPUT ${image}
  COMMAND ${CLIQ_HIPCC} --genco -ffp-contract=off ${cliq_hip_flags} -I${PROJECT_SOURCE_DIR}/src
          -I${PROJECT_SOURCE_DIR}/include -o ${image} ${device}/kernels/kernels.hip
  DEPENDS ${kernel_sources} ${PROJECT_SOURCE_DIR}/include/cliq.h
  COMMENT "Compiling the kernels for AMD GPUs")
add_custom_target(hip_kernels DEPENDS ${image})
add_dependencies(cliq_objects hip_kernels)
target_sources(cliq_objects PRIVATE ${device}/hip.c ${device}/hip_image.c)
target_include_directories(cliq_objects SYSTEM PRIVATE ${CLIQ_HIP_INCLUDE})
set_source_files_properties(${device}/hip_image.c TARGET_DIRECTORY cliq_objects PROPERTIES OBJECT_DEPENDS ${image}
                            COMPILE_DEFINITIONS CQ_KERNEL_IMAGE="${image}")
