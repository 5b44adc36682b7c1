/* Collectives on host memory, between the ranks of one host. */
#pragma once

#include "base/handover.h"
#include "boot/meet.h"
#include "coll/call.h"
#include "memory/remote.h"
#include "reduce/reduce.h"

/* The limits come from rank 0's caches and from settings that all share, so all ranks select alike. */
struct cq_host {
    struct cq_group *group;
    struct cq_hosts *hosts; /* if this is one host of several */
    const struct cq_instruction_set *set;
    struct cq_region stage;
    uint64_t trays_passed; /* meetings that have used trays */
    size_t tray_bytes;     /* what a rank can stage for one meeting */
    bool is_crowded;
    struct cq_handover handover;
    struct cq_remote remote;
    size_t single_copy_from;   /* from here, blocks may be read where they lie; or SIZE_MAX */
    size_t one_shot_most;      /* up to here every rank reduces all of the message */
    size_t zero_copy_from;     /* from here, buffers in windows are used where they lie */
    size_t fetched_at_meeting; /* the most of a peer's tray that is asked for as soon as it arrives */
    size_t prefetch_from;      /* from here, reductions into the cache ask for lines ahead; or SIZE_MAX */
    size_t stream_from;        /* from here, results bypass the cache */
    size_t zero_copy_streams_from;
};

/* A step of set-up; takes this rank's status so far and returns a shared verdict. */
cliq_status cq_host_create(struct cq_host *host, struct cq_mailbox *mailbox, cliq_status own);
void cq_host_destroy(struct cq_host *host);

CQ_INLINE cliq_status cq_host_run(struct cq_host *host, cq_host_collective *collective,
                                  const struct cq_call *call) {
    cq_call_begin(host->group, call->signature);
    return collective(host, call);
}

cq_host_collective cq_host_barrier;
/* host_reduce.c */
cq_host_collective cq_host_allreduce, cq_host_reduce, cq_host_reduce_scatter, cq_host_allreduce_rmsnorm;
/* The part of an all-reduce with RMSNorm that follows the all-reduce. */
void cq_host_normalize(const struct cq_host *host, const struct cq_call *call);
/* host_move.c */
cq_host_collective cq_host_broadcast, cq_host_broadcast_alloc, cq_host_allgather, cq_host_allgatherv,
    cq_host_gather, cq_host_scatter, cq_host_alltoall, cq_host_alltoallv;

/* A tray is a rank's staging memory for one meeting, under the same rules as its slot. Trays take their turns
 * only at meetings that use them: a barrier in between must not undo the swap that keeps them in the cache.
 */
CQ_INLINE char *cq_tray(const struct cq_host *host, int rank, uint64_t turn) {
    return host->stage.base + cq_turn(host->group, rank, turn) * host->tray_bytes;
}

CQ_INLINE char *cq_own_tray(const struct cq_host *host) {
    return cq_tray(host, host->group->rank, host->trays_passed + 1);
}

CQ_INLINE const char *cq_peer_tray(const struct cq_host *host, int rank) {
    return cq_tray(host, rank, host->trays_passed);
}

/* Two ranks that both stage write to lines that they have just read. One that only sends has no such luck. */
CQ_INLINE void cq_stage(struct cq_host *host, bool is_one_way, void *tray, const void *data, size_t bytes) {
    if (is_one_way && host->group->size == 2)
        cq_hand_over(&host->handover, host->set->stream, tray, data, bytes);
    else
        cq_copy(tray, data, bytes);
}

/* A tray that holds something for each other rank has a lane for each. */
CQ_INLINE size_t cq_lane(int sender, int receiver) {
    return (size_t)(receiver - (receiver > sender));
}

CQ_INLINE size_t cq_lane_bytes(size_t room, int size) {
    return (size > 2 ? room / (size_t)(size - 1) : room) & ~(size_t)(CQ_LINE - 1);
}

/* When data flows one way, smaller pieces let the reader start while the writer goes on. */
CQ_INLINE size_t cq_pipelined_piece(const struct cq_host *host, size_t bytes, size_t most) {
    return host->is_crowded
               ? most
               : cq_min(cq_max(cq_round_up(bytes / 4, CQ_LINE), 8 * CQ_KIB), cq_min(most, 64 * CQ_KIB));
}
