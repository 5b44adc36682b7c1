file(GLOB sources CONFIGURE_DEPENDS base/*.c boot/*.c boot/launchers/*.c memory/*.c link/*.c coll/*.c api/*.c)
add_library(cliq_objects OBJECT ${sources} reduce/types.c reduce/portable.c reduce/reduce.c device/gpu.c
            device/copier.c device/driver.c device/progress.c device/reaper.c device/nvml.c device/nvshmem.c)
target_include_directories(cliq_objects PRIVATE . ${PROJECT_SOURCE_DIR}/include)
target_compile_options(cliq_objects PRIVATE -fno-semantic-interposition -fno-plt -fno-math-errno)
# Pairing scalar moves into vectors makes loads that stall behind fresh stores, which shows in a short call.
set_property(SOURCE ${sources} APPEND PROPERTY COMPILE_FLAGS -fno-tree-slp-vectorize)

if(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  target_sources(cliq_objects PRIVATE reduce/neon.c)
else()
  target_sources(cliq_objects PRIVATE reduce/avx2.c reduce/avx512.c)
  # Tuned for no processor, gcc clears a call's record with a string instruction, which is slow to start.
  set_source_files_properties(api/reductions.c api/movements.c PROPERTIES COMPILE_OPTIONS -mtune=skylake)
  set_source_files_properties(reduce/avx2.c PROPERTIES COMPILE_OPTIONS "-mavx2;-mf16c;-mprfchw")
  set_source_files_properties(reduce/avx512.c PROPERTIES COMPILE_OPTIONS
                              "-mavx512f;-mavx512bw;-mavx512dq;-mavx512vl;-mprfchw")
endif()

# Only the headers are needed here. With dma-buf, they have all that cliq uses.
find_file(CLIQ_VERBS_HEADER infiniband/verbs.h)
if(CLIQ_VERBS_HEADER)
  file(STRINGS ${CLIQ_VERBS_HEADER} has_verbs REGEX ibv_reg_dmabuf_mr)
endif()
if(CLIQ_VERBS AND has_verbs)
  set(CLIQ_HAS_VERBS ON PARENT_SCOPE)
  target_sources(cliq_objects PRIVATE link/verbs/adapters.c link/verbs/ports.c link/verbs/rail.c
                 link/verbs/rail_setup.c)
else()
  target_sources(cliq_objects PRIVATE link/verbs/absent.c)
endif()

if(CLIQ_HAS_CUDA)
  set(image ${CMAKE_CURRENT_BINARY_DIR}/kernels.fatbin)
  file(GLOB kernel_sources CONFIGURE_DEPENDS device/kernels/*)
  add_custom_command(
    OUTPUT ${image}
    COMMAND ${CMAKE_CUDA_COMPILER} -fatbin -std=c++17 -fmad=false --threads=0 ${cliq_cuda_flags}
            -I${CMAKE_CURRENT_SOURCE_DIR} -I${PROJECT_SOURCE_DIR}/include -o ${image}
            ${CMAKE_CURRENT_SOURCE_DIR}/device/kernels/kernels.cu
    DEPENDS ${kernel_sources} ${PROJECT_SOURCE_DIR}/include/cliq.h
    COMMENT "Compiling the GPU kernels")
  target_sources(cliq_objects PRIVATE device/cuda.c device/cuda_switch.c device/cuda_image.c)
  target_include_directories(cliq_objects SYSTEM PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
  set_source_files_properties(device/cuda_image.c PROPERTIES OBJECT_DEPENDS ${image}
                              COMPILE_DEFINITIONS CQ_KERNEL_IMAGE="${image}")
else()
  target_sources(cliq_objects PRIVATE device/no_cuda.c)
endif()

add_library(cliq SHARED $<TARGET_OBJECTS:cliq_objects>)
add_library(cliq_static STATIC $<TARGET_OBJECTS:cliq_objects>)
set_target_properties(cliq_static PROPERTIES OUTPUT_NAME cliq)
set_target_properties(cliq PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR}
                      LINK_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/libcliq.map)
# The library's threads and the driver's callbacks may outlive a dlclose.
target_link_options(cliq PRIVATE -Wl,--version-script=${CMAKE_CURRENT_SOURCE_DIR}/libcliq.map -Wl,-z,nodelete)
foreach(library cliq cliq_static)
  add_library(cliq::${library} ALIAS ${library})
  target_include_directories(${library} INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
                             $<INSTALL_INTERFACE:include>)
  target_link_libraries(${library} PUBLIC Threads::Threads PRIVATE m ${CMAKE_DL_LIBS})
endforeach()

# For the command, and for tests of single layers.
add_library(cliq_internals INTERFACE)
target_include_directories(cliq_internals INTERFACE .)
target_link_libraries(cliq_internals INTERFACE cliq_static)
