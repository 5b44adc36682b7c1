/* Kernels run on the stand-in as they would on a GPU. */
#include "stand_in/direct.h"

enum { BLOCKS = 32, THREADS = BLOCKS * PROBE_THREADS };

static struct probe start_with_words(uint64_t value) {
    CUDA(cudaSetDevice(0));
    return (struct probe){pinned_words(THREADS), pinned_words(THREADS), .value = value};
}

TEST(all_of_the_largest_argument_arrives) {
    _Static_assert(sizeof(struct probe) == 4096, "the most that a kernel takes");
    const struct probe probe = start_with_words(7);
    run_probe("probe_store", 1000, probe);
    for (int block = 0; block <= 1000; block++)
        CHECK(probe.words[block] == (block < 1000 ? 7 : 0));
}

TEST(each_block_has_its_own_shared_memory_which_starts_as_garbage) {
    const struct probe probe = start_with_words(20);
    run_probe("probe_share", BLOCKS, probe);
    for (uint64_t thread = 0; thread < THREADS; thread++)
        CHECK(probe.words[thread] == (thread ^ 1) && probe.other[thread] > THREADS);
}

TEST(a_missing_barrier_shows_in_either_direction) {
    const struct probe probe = start_with_words(0);
    int stale[2] = {0};
    run_probe("probe_share", BLOCKS, probe);
    for (uint64_t thread = 0; thread < THREADS; thread++)
        stale[thread % 2] += probe.words[thread] != (thread ^ 1);
    CHECK(stale[0] && stale[1]);
}

TEST(lanes_swap_and_blocks_vote) {
    const struct probe probe = start_with_words(0);
    run_probe("probe_vote", 1, probe);
    for (uint64_t thread = 0; thread < PROBE_THREADS; thread++)
        CHECK(probe.words[thread] == thread / 32 * 1024 + 496 && probe.other[thread] == 2);
}

TEST(only_resident_blocks_can_meet_and_their_waiting_leaves_the_processor_free) {
    enum { RESIDENT = 8 * 1024 / PROBE_THREADS };
    struct probe probe = start_with_words(RESIDENT);
    CUstream stream = new_stream();
    launch_probe("probe_meet", RESIDENT / 2, stream, probe);
    run_probe("probe_meet", RESIDENT / 2, probe);
    CU(cuStreamSynchronize(stream));

    volatile uint64_t *arrived = probe.words = probe.other;
    probe.value++;
    launch_probe("probe_meet", RESIDENT + 1, stream, probe);
    while (*arrived < RESIDENT)
        sleep_for(0.01);
    const double start = processor_seconds();
    sleep_for(0.3);
    CHECK(*arrived == RESIDENT && processor_seconds() - start < 0.15);
    *arrived = RESIDENT + 1;
    CU(cuStreamSynchronize(stream));
    CHECK(*arrived == RESIDENT + 2);
}

TEST(multimem_instructions_act_on_all_bound_memory) {
    /* 1 and 2, in the lowest and the highest element of a word, give 3. */
    static const struct {
        cliq_type type;
        uint64_t terms[2], sum;
    } trials[] = {{CLIQ_F32, {0x3f8000003f800000, 0x4000000040000000}, 0x4040000040400000},
                  {CLIQ_F16, {0x3c00000000003c00, 0x4000000000004000}, 0x4200000000004200},
                  {CLIQ_BF16, {0x3f80000000003f80, 0x4000000000004000}, 0x4040000000004040}};
    const size_t bytes = 2 * MULTICAST_GRANULE;
    const size_t offset = MULTICAST_GRANULE + 32;
    setenv("STAND_IN_DEVICES", "2", 1);
    setenv("STAND_IN_MULTICAST", "1", 1);
    CUDA(cudaSetDevice(0));
    const handle multicast = create_multicast(bytes, 2);
    CUdeviceptr parts[2];
    for (int device = 0; device < 2; device++) {
        const handle memory = create_memory(device, bytes, BY_FD);
        CU(cuMulticastBindMem(multicast, 0, memory, 0, bytes, 0));
        parts[device] = map_for(0, memory, bytes) + offset + 8;
    }
    const CUdeviceptr all = map_for(0, import_fd(export_fd(multicast)), bytes) + offset;
    for (size_t i = 0; i < COUNT_OF(trials); i++) {
        write_word(parts[0], trials[i].terms[0]);
        write_word(parts[1], trials[i].terms[1]);
        run_probe("probe_multicast", 1, (struct probe){pointer(all), .value = trials[i].type});
        CHECK(read_word(parts[0]) == trials[i].sum && read_word(parts[1]) == trials[i].sum);
    }
}
