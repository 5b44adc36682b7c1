add_c_suite(shrink host faults/shrink_test.c cliq)
add_suite_on_hosts(shrink halves shrink)
