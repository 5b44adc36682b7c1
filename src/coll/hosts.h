/* Collectives of a communicator on several hosts: the direct algorithms within each host, and schedules
 * between. */
#pragma once

#include "coll/engine.h"
#include "coll/host.h"

/* Where the ranks are. Hosts are numbered in the order of their lowest ranks. */
struct cq_rank_map {
    int rank, size;
    int hosts;
    int fewest;                /* ranks on any host */
    int *host_of, *local_rank; /* by rank */
    int *leaders;              /* by host: its first rank */
    int *lane;                 /* by host: the rank with this one's local rank, if that is below `fewest` */
    int neighbours[CQ_MAX_RANKS]; /* by local rank */
    int local_size;
};

struct cq_hosts {
    struct cq_rank_map map;
    struct cq_host *host;
    struct cq_engine engine;
    struct cq_wire *wire_of_puts; /* which a barrier flushes */
    char *work;                   /* for what a reduction holds that has no place in the caller's buffers */
    size_t work_bytes;
};

/* Without `shares_memory`, each rank counts as a host. It must be destroyed in any case. */
cliq_status cq_hosts_lay_out(struct cq_hosts *hosts, const struct cq_card *cards, int rank, int size,
                             bool shares_memory);
void cq_hosts_destroy(struct cq_hosts *hosts);

/* Any collective; `host->hosts` is its communicator. */
cq_host_collective cq_hosts_collective;

/* For the library's own calls: the first begins one, and the others are its steps. */
cliq_status cq_hosts_begin(struct cq_hosts *hosts, struct cq_signature call);
/* As cq_agree, but a message is passed on as it is. */
cliq_status cq_hosts_agree(struct cq_hosts *hosts, cliq_status own);
/* `all` has `bytes` for each rank, of which this rank has filled its own. */
cliq_status cq_hosts_gather(struct cq_hosts *hosts, void *all, size_t bytes);

/* ---- hosts_reduce.c ---- */

cliq_status cq_hosts_allreduce(struct cq_hosts *hosts, const struct cq_call *call, bool wants_result);
cliq_status cq_hosts_reduce_scatter(struct cq_hosts *hosts, const struct cq_call *call);
