/* Lets `cliq bench` time NCCL. */
#include <cstdio>
#include <cstdlib>
#include <nccl.h>
#include <string>

#include "bench/plugins.h"

namespace {

ncclComm_t comm;

void must(ncclResult_t result) {
    if (result == ncclSuccess)
        return;
    fprintf(stderr, "cliq bench: NCCL: %s: %s\n", ncclGetErrorString(result), ncclGetLastError(nullptr));
    exit(EXIT_FAILURE);
}

const char *name() {
    static char text[32];
    int version;
    must(ncclGetVersion(&version));
    snprintf(text, sizeof text, "NCCL %d.%d.%d", version / 10000, version / 100 % 100, version % 100);
    return text;
}

void attach(int rank, int size, void (*share)(void *, size_t)) {
    /* NCCL refuses two ranks on one GPU unless they seem to be on different hosts. */
    int devices = 0;
    if (cudaGetDeviceCount(&devices) == cudaSuccess && devices < size) {
        setenv("NCCL_HOSTID", ("cliq-bench-" + std::to_string(rank)).c_str(), 1);
        setenv("NCCL_SOCKET_IFNAME", "lo", 0);
    }
    ncclUniqueId id = {};
    if (rank == 0)
        must(ncclGetUniqueId(&id));
    share(&id, sizeof id);
    must(ncclCommInitRank(&comm, size, id, rank));
}

ncclDataType_t type_of(cliq_type type) {
    switch (type) {
    case CLIQ_F32: return ncclFloat32;
    case CLIQ_F16: return ncclFloat16;
    case CLIQ_BF16: return ncclBfloat16;
    case CLIQ_F64: return ncclFloat64;
    case CLIQ_I32: return ncclInt32;
    case CLIQ_I64: return ncclInt64;
    case CLIQ_U8: return ncclUint8;
    default: return ncclNumTypes;
    }
}

bool supports(const bench_call *call) {
    return call->collective == BENCH_ALLREDUCE && type_of(call->type) != ncclNumTypes && call->op == CLIQ_SUM;
}

void run(const bench_call *call) {
    must(ncclAllReduce(call->in, call->out, call->count, type_of(call->type), ncclSum, comm,
                       static_cast<cudaStream_t>(call->stream)));
}

void leave() {
    if (comm)
        must(ncclCommDestroy(comm));
}

} // namespace

extern "C" const struct bench_peer bench_peer = {name, nullptr, attach, supports, run, leave};
