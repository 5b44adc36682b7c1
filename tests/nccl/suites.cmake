# The NCCL drop-in.
set(nccl ${CMAKE_CURRENT_LIST_DIR})
set(nccl_loopback NCCL_SOCKET_IFNAME=lo)

add_c_suite(nccl_plain host ${nccl}/plain_test.c cliq cliq_nccl)
target_sources(nccl_plain_test PRIVATE ${nccl}/checks.c)

# PyTorch brings NVIDIA's library and its header.
add_suite(nccl_abi peers ${here}/with-tools g++ nm readelf ${CMAKE_CURRENT_BINARY_DIR}/torchrun ${python}
          ${nccl}/abi_test.py ${PROJECT_BINARY_DIR})
add_suite(nccl_run peers ${here}/with-tools ${python} ${nccl}/run_test.py ${PROJECT_BINARY_DIR})
add_suite(gpu_nccl_torch gpu ${here}/with-tools ${python} ${nccl}/torch_test.py ${PROJECT_BINARY_DIR})
set_tests_properties(nccl_abi nccl_run gpu_nccl_torch PROPERTIES ENVIRONMENT PYTHONPATH=${here})

set(nccl_sources ${nccl}/checks.c ${nccl}/job.c ${nccl}/lifetime_cases.c)
if(NOT CLIQ_HAS_CUDA)
  add_skipped_suite(gpu_nccl gpu "cliq was built without CUDA")
  return()
endif()
add_c_suite(gpu_nccl gpu ${nccl}/stream_cases.c gpu_test_support cliq_nccl)
target_sources(gpu_nccl_test PRIVATE ${nccl_sources})
set_tests_properties(gpu_nccl PROPERTIES ENVIRONMENT ${nccl_loopback})

if(NOT TARGET stand_in)
  return()
endif()
add_stand_in_program(nccl ${nccl}/stream_cases.c)
target_sources(stand_in_nccl_test PRIVATE ${nccl_sources})
target_link_libraries(stand_in_nccl_test PRIVATE cliq_nccl)
set_target_properties(stand_in_nccl_test PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/stand_in)
add_stand_in_suite(nccl_one_gpu nccl ${nccl_loopback} STAND_IN_CHECK_LEAKS=1)
add_stand_in_suite(nccl_four_gpus nccl ${nccl_loopback} STAND_IN_CHECK_LEAKS=1 STAND_IN_DEVICES=4)
add_suite(stand_in_nccl_on_hosts network ${here}/with-tools /usr/sbin/ip unshare nsenter -- ${here}/on-hosts halves
          $<TARGET_FILE:stand_in_nccl_test> processes)
set_tests_properties(stand_in_nccl_on_hosts PROPERTIES ENVIRONMENT
                     "LD_LIBRARY_PATH=$<TARGET_FILE_DIR:stand_in>;STAND_IN_VMM=0")
