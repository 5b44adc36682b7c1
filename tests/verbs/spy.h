/* Watches the library's calls to the real libibverbs, and stands in for what Soft-RoCE lacks. */
#pragma once

#include "link/verbs/library.h"

extern struct spy {
    /* What this process has done. */
    _Atomic long posts, requests, signalled, inlined, immediates, atomics, reads;
    _Atomic size_t written[2]; /* bytes, by card */
    _Atomic uintptr_t latest_source;
    struct ibv_qp_attr connection; /* the latest */
    int dmabufs, plain_registrations;
    uint64_t dmabuf_offset;

    /* What the cards seem to be. */
    bool is_infiniband, needs_global_route;
    bool takes_dmabuf, refuses_memory, refuses_posts, is_absent;
} spy;

void start_spying(void);
