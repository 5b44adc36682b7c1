# The GPU suites that need more than one C file. Their sources are in gpu/extra.
set(extra ${CMAKE_CURRENT_LIST_DIR}/extra)

if(CLIQ_HIP)
  set(hip_architectures ${cliq_hip_flags})
  list(FILTER hip_architectures INCLUDE REGEX offload-arch)
  list(LENGTH hip_architectures count)
  add_c_suite(hip hip ${extra}/hip_suite.c cliq_internals)
  set_tests_properties(hip PROPERTIES ENVIRONMENT HIP_ARCHITECTURES=${count})
  # cliq_device.h must compile for AMD GPUs too.
  add_custom_command(
    OUTPUT device_kernel.o
    COMMAND ${CLIQ_HIPCC} ${cliq_hip_flags} -I${PROJECT_SOURCE_DIR}/include -I${CMAKE_CURRENT_SOURCE_DIR}
            -DcudaStream_t=hipStream_t -DcudaGetLastError=hipGetLastError -c ${extra}/device_kernel.cu
            -o device_kernel.o
    DEPENDS ${extra}/device_kernel.cu ${extra}/device_kernel.cuh ${PROJECT_SOURCE_DIR}/include/cliq_device.h)
  add_custom_target(hip_device_kernel DEPENDS device_kernel.o)
  add_dependencies(hip_test hip_device_kernel)
endif()

if(NOT CLIQ_HAS_CUDA)
  return()
endif()

add_c_suite(gpu_device gpu ${extra}/device_suite.c gpu_test_support)
target_sources(gpu_device_test PRIVATE ${extra}/device_kernel.cu)

# The static library, with other kernels in place of its own, and a faked multicast address.
set(image ${CMAKE_CURRENT_BINARY_DIR}/multimem_fake.fatbin)
set(image_source ${PROJECT_SOURCE_DIR}/src/device/cuda_image.c)
file(GLOB kernel_sources CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/src/device/kernels/*)
add_custom_command(
  OUTPUT ${image}
  COMMAND ${CMAKE_CUDA_COMPILER} -fatbin -std=c++17 -fmad=false --threads=0 ${cliq_cuda_flags}
          "-DCQ_MULTIMEM_HEADER=\"gpu/extra/multimem_fake.cuh\"" -I${PROJECT_SOURCE_DIR}/src
          -I${PROJECT_SOURCE_DIR}/include -I${CMAKE_CURRENT_SOURCE_DIR} -o ${image}
          ${PROJECT_SOURCE_DIR}/src/device/kernels/kernels.cu
  DEPENDS ${kernel_sources} ${extra}/multimem_fake.cuh ${extra}/multimem_suite.h
  VERBATIM)
set_source_files_properties(${image_source} PROPERTIES OBJECT_DEPENDS ${image}
                            COMPILE_DEFINITIONS CQ_KERNEL_IMAGE="${image}")
add_c_suite(gpu_multimem gpu ${extra}/multimem_suite.c cliq_internals ${cuda_runtime} rt)
target_sources(gpu_multimem_test PRIVATE ${extra}/multimem_fake.c ${image_source} ${gpu_support_sources})
target_include_directories(gpu_multimem_test SYSTEM PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
target_link_options(gpu_multimem_test PRIVATE -Wl,--wrap=cq_region_create_device,--wrap=cq_region_destroy)

if(NOT TARGET stand_in)
  return()
endif()

enable_language(CXX)
add_library(stand_in_device_kernel OBJECT ${extra}/device_kernel_stand_in.cpp)
target_include_directories(stand_in_device_kernel PRIVATE ${extra})
target_include_directories(stand_in_device_kernel SYSTEM PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
target_compile_features(stand_in_device_kernel PRIVATE cxx_std_17)
target_link_libraries(stand_in_device_kernel PRIVATE stand_in_kernel_options)
target_sources(stand_in PRIVATE $<TARGET_OBJECTS:stand_in_device_kernel>)
target_sources(stand_in PRIVATE ${extra}/multimem_stand_in.c)
target_link_options(stand_in PRIVATE -Wl,--wrap=locate_parts)
foreach(name device multimem)
  add_stand_in_program(${name} ${extra}/${name}_suite.c)
  set_target_properties(stand_in_${name}_test PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/stand_in)
endforeach()
add_stand_in_suite(multimem multimem)
add_stand_in_suite(device_one_gpu device)
add_stand_in_suite(device_no_vmm device STAND_IN_DEVICES=2 STAND_IN_VMM=0)
add_stand_in_suite(device_multicast device STAND_IN_DEVICES=8 STAND_IN_MULTICAST=1)

# In a folder of its own, since one case needs the library to be missing.
add_library(nvshmem_model SHARED ${extra}/nvshmem_model.c)
set_target_properties(nvshmem_model PROPERTIES OUTPUT_NAME nvshmem_host SOVERSION 3
                      LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/nvshmem_model)
target_link_libraries(nvshmem_model PRIVATE cliq)
add_dependencies(stand_in_nvshmem_test nvshmem_model)
