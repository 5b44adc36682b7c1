/* What the kernels and the host code that launches them have in common. Compiles as C and as CUDA C++. */
#pragma once

#include <stdint.h>

#include "cliq.h"

#if defined(__CUDACC__) || defined(__HIP__)
#define CQ_BOTH_SIDES static inline __host__ __device__
#else
#define CQ_BOTH_SIDES static inline
#endif

enum {
    CQ_BLOCK_THREADS = 512,
    CQ_RESIDENT_BLOCKS = 2, /* that fit on a multiprocessor at once */
    CQ_MOST_BLOCKS = 512,   /* of a kernel that meets its peers */
    CQ_VECTOR_BYTES = 16,
    CQ_UNIT_BYTES = 8, /* of data in a packet, which is twice as long */
};

/* Marks a word as filled, so that 0 can mean empty. */
#define CQ_FULL (UINT64_C(1) << 63)

/* A rank's call, as its peers check it. Buffers are given by location: see memory/directory.h. */
enum { CQ_CALL_COUNT, CQ_CALL_WHAT, CQ_CALL_IN, CQ_CALL_OUT, CQ_CALL_WORDS };
struct cq_device_call {
    uint64_t word[CQ_CALL_WORDS];
};

/* ---- In shared host memory: how kernels, streams and keepers reach each other ---- */

enum cq_trouble {
    CQ_NO_TROUBLE,
    CQ_STOPPED, /* by a fault that is already known */
    CQ_PEER_GONE,
    CQ_PEER_LATE,
    CQ_CALLS_DIFFER,
    CQ_CALLS_OVERLAP,
};

struct cq_stream_member {
    uint64_t gate; /* see coll/gpu_delegated.c */
    uint64_t apart[15];

    /* Why the rank's kernel gave up. It writes these, then `trouble`, then `stop`, with fences between. */
    uint32_t trouble;
    int32_t peer;
    uint64_t missing;
    struct cq_device_call own_call, peer_call;
    uint64_t padding[6];
};

struct cq_stream_board {
    uint32_t stop;
    uint32_t padding[15];
    uint8_t gone[CLIQ_MAX_HOST_RANKS];
    struct cq_stream_member member[CLIQ_MAX_HOST_RANKS];
};

/* ---- In each rank's device memory, which all ranks map ---- */

/* A delegated call's descriptor. Each word costs a stream operation, so the third, which holds the high bits,
 * is written only when some are set. From the low end, with the width of each field:
 *   word 0: in 45, count 3 (its bits 19 to 21), what 14, CQ_TICKET_IS_WIDE, CQ_FULL
 *   word 1: out 45, count 19
 *   word 2: the rest of in 18, of out 18, of count 28 */
struct cq_ticket {
    uint64_t word[4];
};

#define CQ_TICKET_IS_WIDE (UINT64_C(1) << 62)

CQ_BOTH_SIDES uint64_t cq_bits(uint64_t word, unsigned from, unsigned count) {
    return word >> from & ((UINT64_C(1) << count) - 1);
}

/* Holds counts below 2^50 and locations below 2^63. */
CQ_BOTH_SIDES struct cq_ticket cq_ticket_pack(struct cq_device_call call) {
    const uint64_t count = call.word[CQ_CALL_COUNT];
    const uint64_t in = call.word[CQ_CALL_IN];
    const uint64_t out = call.word[CQ_CALL_OUT];
    struct cq_ticket ticket = {{0}};
    ticket.word[2] = in >> 45 | out >> 45 << 18 | count >> 22 << 36;
    ticket.word[1] = cq_bits(out, 0, 45) | cq_bits(count, 0, 19) << 45;
    ticket.word[0] = cq_bits(in, 0, 45) | cq_bits(count, 19, 3) << 45 | call.word[CQ_CALL_WHAT] << 48 |
                     (ticket.word[2] ? CQ_TICKET_IS_WIDE : 0) | CQ_FULL;
    return ticket;
}

CQ_BOTH_SIDES struct cq_device_call cq_ticket_unpack(struct cq_ticket ticket) {
    const uint64_t high = ticket.word[0] & CQ_TICKET_IS_WIDE ? ticket.word[2] : 0;
    struct cq_device_call call;
    call.word[CQ_CALL_COUNT] = ticket.word[1] >> 45 | cq_bits(ticket.word[0], 45, 3) << 19 | high >> 36 << 22;
    call.word[CQ_CALL_WHAT] = cq_bits(ticket.word[0], 48, 14);
    call.word[CQ_CALL_IN] = cq_bits(ticket.word[0], 0, 45) | cq_bits(high, 0, 18) << 45;
    call.word[CQ_CALL_OUT] = cq_bits(ticket.word[1], 0, 45) | cq_bits(high, 18, 18) << 45;
    return call;
}

/* Followed by the arrays that cq_control_layout places. */
struct cq_control {
    uint32_t trouble;      /* once set, this rank's kernels do nothing */
    uint32_t tickets_read; /* by this many blocks of the current delegated kernel */
    uint32_t padding[30];
    uint32_t rounds[CQ_MOST_BLOCKS]; /* twice the calls that each block has finished; odd during one */
    struct cq_ticket ticket[CLIQ_MAX_HOST_RANKS];
};

/* Byte offsets in the control memory. */
struct cq_control_layout {
    uint64_t calls;   /* struct cq_device_call [block][parity][sender] */
    uint64_t done;    /* uint64_t [block][sender] */
    uint64_t packets; /* 2 * CQ_UNIT_BYTES [parity][sender][units] */
    uint64_t units;
};

/* ---- A kernel's argument ---- */

/* A window as this rank maps it, all parts together. */
struct cq_device_window {
    char *base;
    uint64_t origin; /* the location of `base` */
    uint64_t bytes;
};

struct cq_launch {
    struct cq_device_call call;
    struct cq_device_window in, out;
    uint64_t bytes;
    int32_t type;
    uint32_t op;
    int32_t rank, size;
    char *control; /* rank 0's; the others follow at intervals of control_stride */
    uint64_t control_stride;
    struct cq_control_layout layout;
    struct cq_stream_board *board;
    uint64_t timeout; /* nanoseconds */
};
