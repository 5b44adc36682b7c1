set(faults ${CMAKE_CURRENT_LIST_DIR})

add_c_suite(shrink host faults/shrink_test.c cliq)
add_suite_on_hosts(shrink halves shrink)

add_executable(train_on ${PROJECT_SOURCE_DIR}/examples/language_model/train_on.c)
target_link_libraries(train_on PRIVATE cliq m)
add_executable(stuck faults/stuck.c)
set_target_properties(stuck PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
target_link_libraries(stuck PRIVATE cliq)
add_dependencies(suites stuck train_on)
set(inspect ${here}/with-tools ${python} ${faults}/inspect_test.py ${PROJECT_BINARY_DIR})
add_suite(inspect host ${inspect} Status Doctor Trace Example)
if(TARGET stand_in)
  add_suite(stand_in_doctor stand-in ${inspect} DoctorOnStandIn)
endif()

add_c_suite(campaign host faults/campaign_test.c cliq_internals)
target_sources(campaign_test PRIVATE faults/failing.c faults/workload.c)
file(STRINGS faults/failing.c wrapped REGEX "^WRAP")
list(TRANSFORM wrapped REPLACE "^[A-Z_]+\\(([a-z0-9_]+),.*" "-Wl,--wrap=\\1")
target_link_options(campaign_test PRIVATE ${wrapped})
add_suite_on_hosts(campaign halves campaign random_harm)

add_c_suite(pitfall host faults/pitfall_test.c cliq_internals)
target_sources(pitfall_test PRIVATE faults/workload.c)
# Sanitizers keep freed memory, so this is no host suite.
add_c_suite(limit limits faults/limit_test.c cliq)
add_test_program(recovery_bench faults/recovery_bench.c cliq)

add_suite(models proofs ${here}/with-tools spin cc -- ${faults}/check-models)
add_suite(fuzz proofs ${here}/with-tools clang setarch -- ${faults}/fuzz/run ${PROJECT_BINARY_DIR} -seed=1 -runs=40000)
