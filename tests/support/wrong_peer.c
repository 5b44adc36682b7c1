/* A peer for `cliq bench` that forgets the other ranks, to show that the benchmark's check can fail. */
#include <string.h>

#include "bench/plugins.h"

static const char *name(void) {
    return "a careless peer";
}

static bool supports(const struct bench_call *call) {
    return call->count > 0;
}

static void copy_own_input(const struct bench_call *call) {
    memcpy(call->out, call->in, call->count * sizeof(float));
}

static void leave(void) {}

const struct bench_peer bench_peer = {
    .name = name, .supports = supports, .call = copy_own_input, .leave = leave};
