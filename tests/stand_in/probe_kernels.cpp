#include "device/kernels/platform.cuh"
#include "stand_in/probes.h"

CQ_KERNEL probe_store(const CQ_ARGUMENT probe probe) {
    probe.words[blockIdx.x] = probe.value;
}

CQ_KERNEL probe_copy(const CQ_ARGUMENT probe probe) {
    *probe.words = load_fresh(probe.other);
}

/* Each block arrives, and waits until `value` have. */
CQ_KERNEL probe_meet(const CQ_ARGUMENT probe probe) {
    if (threadIdx.x != 0)
        return;
    atomicAdd(probe.words, 1);
    while (load_acquire(probe.words) < probe.value)
        relax();
}

/* Each thread reports what it first finds in its slot of shared memory, and then what its neighbour has put
 * in the next. There is a barrier between only if `value` is set. */
CQ_KERNEL probe_share(const CQ_ARGUMENT probe probe) {
    __shared__ uint64_t slots[PROBE_THREADS];
    const unsigned thread = blockIdx.x * PROBE_THREADS + threadIdx.x;
    probe.other[thread] = slots[threadIdx.x];
    slots[threadIdx.x] = thread;
    for (uint64_t barrier = 0; barrier < probe.value; barrier++)
        __syncthreads();
    probe.words[thread] = slots[threadIdx.x ^ 1];
}

CQ_KERNEL probe_vote(const CQ_ARGUMENT probe probe) {
    auto sum = static_cast<float>(threadIdx.x);
    for (int distance = 1; distance < 32; distance *= 2)
        sum += lane_xor(sum, distance);
    probe.words[threadIdx.x] = static_cast<uint64_t>(sum);
    const uint64_t one_voted = __syncthreads_or(threadIdx.x == 77);
    probe.other[threadIdx.x] = 2 * one_voted + __syncthreads_or(0);
}

CQ_KERNEL probe_diverge(const CQ_ARGUMENT probe probe) {
    if (threadIdx.x == probe.value)
        sync_lanes();
    __syncthreads();
}

/* Replaces the 16 bytes in every part by their sum, as type `value`. */
CQ_KERNEL probe_multicast(const CQ_ARGUMENT probe probe) {
    if (threadIdx.x == 0)
        multimem_store(probe.words, multimem_sum(probe.words, static_cast<cliq_type>(probe.value)));
}
