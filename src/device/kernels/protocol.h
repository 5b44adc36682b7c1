/* What the kernels and the host code that launches them have in common. Compiles as C and as CUDA C++. */
#pragma once

#include <stdbool.h>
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
    CQ_UNIT_BYTES = 8,                                 /* of data in a packet, which is twice as long */
    CQ_CHUNK_BYTES = CQ_UNIT_BYTES * CQ_BLOCK_THREADS, /* that a block sends to one rank in one call */
    CQ_ROW_CHUNKS = 8,                                 /* the most in a row of the fused RMSNorm */
    CQ_ROW_SUMS = CQ_ROW_CHUNKS * CQ_BLOCK_THREADS / 32,
    CQ_MOST_MESSAGES = 1024, /* that one rank sends, or receives, in one group */
    CQ_PASSED_RECEIPTS = 64  /* that fit in a kernel's argument */
};

/* Marks a word as filled, so that 0 can mean empty. */
#define CQ_FULL (UINT64_C(1) << 63)

CQ_BOTH_SIDES uint64_t cq_bits(uint64_t word, unsigned from, unsigned count) {
    return word >> from & ((UINT64_C(1) << count) - 1);
}

/* ---- Locations: how a rank tells others where a buffer is ----
 *
 * With the low bit clear, the rest is an address that is valid for the reader. With it set, the rest is a
 * segment's tag above an offset, and the reader looks up where it has mapped that segment: see
 * memory/exchange.h. Either way, adding twice a distance moves a location by that distance. */

enum { CQ_SEGMENTS = 512, CQ_TAG_BITS = 23, CQ_OFFSET_BITS = 38, CQ_SEGMENT_ALIGNMENT = 256 };

/* A kernel trusts a mapping that it has looked up for this long. No tag comes round again sooner. */
#define CQ_MAPPING_LIFE UINT64_C(60000000000)

CQ_BOTH_SIDES uint64_t cq_at_address(const void *address) {
    return (uint64_t)(uintptr_t)address << 1;
}

CQ_BOTH_SIDES uint64_t cq_in_segment(uint32_t tag, uint64_t offset) {
    return ((uint64_t)tag << CQ_OFFSET_BITS | offset) << 1 | 1;
}

/* A mapping is one word: the segment's address above its tag. */
CQ_BOTH_SIDES uint64_t cq_mapping(uint32_t tag, uint64_t address) {
    return address / CQ_SEGMENT_ALIGNMENT << CQ_TAG_BITS | tag;
}

/* Stands for the address of a segment that could not be mapped. */
enum { CQ_NOWHERE = CQ_SEGMENT_ALIGNMENT };

/* 0 unless the mapping is of that segment. */
CQ_BOTH_SIDES uint64_t cq_mapped_at(uint64_t mapping, uint32_t tag) {
    return cq_bits(mapping, 0, CQ_TAG_BITS) == tag ? (mapping >> CQ_TAG_BITS) * CQ_SEGMENT_ALIGNMENT : 0;
}

/* ---- Calls ---- */

/* A rank's call, as its peers see it. No word has its top bit set. */
enum {
    CQ_CALL_COUNT,
    CQ_CALL_WHAT,
    CQ_CALL_IN, /* locations; 0 if no peer needs the buffer */
    CQ_CALL_OUT,
    CQ_CALL_LOW, /* the halves of a scaled sum's factor, or of the bytes that an uneven call has for the peer
                  */
    CQ_CALL_HIGH,
    CQ_CALL_MULTICAST_IN, /* equal, and not 0, for buffers at one multicast address */
    CQ_CALL_MULTICAST_OUT,
    CQ_CALL_WORDS
};
/* In place of a factor: a kernel before the call has left it in the rank's `factor` on the board. */
#define CQ_FACTOR_ON_BOARD UINT64_MAX

struct cq_device_call {
    uint64_t word[CQ_CALL_WORDS];
};

/* From each sender s to each receiver r go the call's bytes: from in + r * in_step, to out + s * out_step. */
struct cq_shape {
    uint64_t senders, receivers;
    uint64_t in_step, out_step;
};

/* What an uneven call has for one peer, and wants from it. */
struct cq_pair {
    uint64_t in_at, in_bytes, out_at, out_bytes;
};

/* ---- In shared host memory: how kernels, streams and keepers reach each other ---- */

enum cq_trouble {
    CQ_NO_TROUBLE,
    CQ_STOPPED, /* by a fault that is already known */
    CQ_PEER_GONE,
    CQ_PEER_LATE,
    CQ_CALLS_DIFFER,
    CQ_COUNTS_DIFFER,
    CQ_MESSAGES_DIFFER,
    CQ_CALLS_OVERLAP,
    CQ_NOT_MAPPED,
    CQ_FACTOR_INEXACT,
};

struct cq_stream_member {
    /* See coll/gpu_delegated.c and coll/gpu_messages.c. */
    uint64_t gate;
    uint64_t apart[15];
    uint64_t send_gate[CLIQ_MAX_HOST_RANKS];
    uint64_t receive_gate;

    /* Why the rank's kernel gave up. It writes these, then `trouble`, then `stop`, with fences between. */
    uint32_t trouble;
    int32_t peer;
    uint64_t missing;
    int32_t sender; /* of the data whose counts differ; `peer` is its receiver */
    uint64_t own_call[2], peer_call[2];

    uint64_t factor; /* the bits of a double */
    uint64_t padding[7];
};

struct cq_stream_board {
    uint32_t stop;
    uint32_t padding[14];
    uint32_t ranks_compute; /* between their calls; see coll/gpu_turns.c */
    uint8_t gone[CLIQ_MAX_HOST_RANKS];
    struct cq_stream_member member[CLIQ_MAX_HOST_RANKS];
};

/* The low byte of a delegated call's gate; bit 0 is the watchdog's. See coll/gpu_delegated.c. */
enum { CQ_GATE_OFFERED = 2, CQ_GATE_DONE = 4 };

/* A full send gate names a run of the sender's parcels. */
enum { CQ_PARCEL_BITS = 16, CQ_PARCEL_COUNT_SHIFT = 1, CQ_FIRST_PARCEL_SHIFT = 17 };

/* ---- In each rank's device memory, which all ranks map ---- */

/* A delegated call's descriptor. Each word costs a stream operation, so most calls are packed into two. From
 * the low end, with the width of each field:
 *   word 0: in 45, count 3 (its bits 19 to 21), what 14, CQ_TICKET_IS_WIDE, CQ_FULL
 *   word 1: out 45, count 19
 * A wide one has `what` in word 0, then count, in and out, and last the factor if word 0 says so. */
enum { CQ_TICKET_WORDS = 6 };
struct cq_ticket {
    uint64_t word[CQ_TICKET_WORDS];
};

#define CQ_TICKET_IS_WIDE (UINT64_C(1) << 62)
#define CQ_TICKET_HAS_FACTOR (UINT64_C(1) << 61)

CQ_BOTH_SIDES int cq_ticket_length(uint64_t first_word) {
    return !(first_word & CQ_TICKET_IS_WIDE) ? 2 : first_word & CQ_TICKET_HAS_FACTOR ? 5 : 4;
}

/* The driver maps memory either low in the address space, or near the reader's other mappings, of which
 * `anchor` is one. Bit 44 of a packed location says that it counts from there. */
#define CQ_NEAR_ANCHOR (UINT64_C(1) << 44)

CQ_BOTH_SIDES uint64_t cq_anchor_origin(uint64_t anchor) {
    return 2 * anchor - CQ_NEAR_ANCHOR / 2;
}

/* Has more than 45 bits if the location does not fit. */
CQ_BOTH_SIDES uint64_t cq_location_pack(uint64_t location, uint64_t anchor) {
    const uint64_t distance = location - cq_anchor_origin(anchor);
    return location < CQ_NEAR_ANCHOR   ? location
           : distance < CQ_NEAR_ANCHOR ? distance | CQ_NEAR_ANCHOR
                                       : UINT64_MAX;
}

CQ_BOTH_SIDES uint64_t cq_location_unpack(uint64_t word, uint64_t anchor) {
    return cq_bits(word, 0, 44) + (word & CQ_NEAR_ANCHOR ? cq_anchor_origin(anchor) : 0);
}

CQ_BOTH_SIDES struct cq_ticket cq_wide_ticket(struct cq_device_call call) {
    const uint64_t *word = call.word;
    const uint64_t factor = word[CQ_CALL_LOW] | word[CQ_CALL_HIGH] << 32;
    const struct cq_ticket wide = {
        {word[CQ_CALL_WHAT] | (factor ? CQ_TICKET_HAS_FACTOR : 0) | CQ_TICKET_IS_WIDE | CQ_FULL,
         word[CQ_CALL_COUNT], word[CQ_CALL_IN], word[CQ_CALL_OUT], factor}};
    return wide;
}

CQ_BOTH_SIDES struct cq_ticket cq_ticket_pack(struct cq_device_call call, uint64_t anchor) {
    const uint64_t *word = call.word;
    const uint64_t count = word[CQ_CALL_COUNT];
    const bool has_factor = word[CQ_CALL_LOW] | word[CQ_CALL_HIGH];
    const uint64_t in = cq_location_pack(word[CQ_CALL_IN], anchor);
    const uint64_t out = cq_location_pack(word[CQ_CALL_OUT], anchor);
    const struct cq_ticket narrow = {
        {in | count >> 19 << 45 | word[CQ_CALL_WHAT] << 48 | CQ_FULL, out | count << 45}};
    return (in | out) >> 45 || count >> 22 || word[CQ_CALL_WHAT] >> 14 || has_factor ? cq_wide_ticket(call)
                                                                                     : narrow;
}

CQ_BOTH_SIDES struct cq_device_call cq_ticket_unpack(struct cq_ticket ticket, uint64_t anchor) {
    const uint64_t *word = ticket.word;
    const bool is_wide = word[0] & CQ_TICKET_IS_WIDE;
    const uint64_t factor = cq_ticket_length(word[0]) == 5 ? word[4] : 0;
    struct cq_device_call call = {{0}};
    call.word[CQ_CALL_COUNT] = is_wide ? word[1] : word[1] >> 45 | cq_bits(word[0], 45, 3) << 19;
    call.word[CQ_CALL_WHAT] = is_wide ? cq_bits(word[0], 0, 61) : cq_bits(word[0], 48, 14);
    call.word[CQ_CALL_IN] = is_wide ? word[2] : cq_location_unpack(word[0], anchor);
    call.word[CQ_CALL_OUT] = is_wide ? word[3] : cq_location_unpack(word[1], anchor);
    call.word[CQ_CALL_LOW] = factor & UINT32_MAX;
    call.word[CQ_CALL_HIGH] = factor >> 32;
    return call;
}

/* A send that waits for its receiver. */
struct cq_parcel {
    uint64_t bytes, what, location;
};

struct cq_receipt {
    uint64_t location, bytes;
    uint64_t what; /* 0 for any tag */
    uint64_t from;
};

/* How the blocks that receive from one rank keep in step; see receive.cuh. */
struct cq_inbox {
    uint64_t taken, found;
    uint64_t source;
    uint32_t next_parcel, blocks_done;
};

/* Followed by the arrays that cq_control_layout places. */
struct cq_control {
    uint32_t trouble; /* once set, this rank's kernels do nothing */
    /* See delegated.cuh and turns.cuh. */
    uint32_t is_done, may_begin, verdict, blocks_begun, blocks_finished;
    uint32_t unused[2];
    uint64_t last_seen, long_gaps; /* a pair */
    uint32_t padding[20];
    struct cq_ticket ticket[CLIQ_MAX_HOST_RANKS];
    struct cq_control *of[CLIQ_MAX_HOST_RANKS]; /* each rank's, as this rank maps it */
    uint32_t rounds[CQ_MOST_BLOCKS]; /* twice the calls that each block has finished; odd during one */
    struct cq_inbox inbox[CLIQ_MAX_HOST_RANKS];
    struct cq_parcel parcel[CQ_MOST_MESSAGES];
    struct cq_receipt receipt[CQ_MOST_MESSAGES]; /* those that are not passed */
};

/* Byte offsets in the control memory. */
struct cq_control_layout {
    uint32_t mappings; /* a mapping and when it was looked up, [rank][CQ_SEGMENTS] */
    uint32_t pairs;    /* struct cq_pair [rank][peer], of a delegated call */
    uint32_t calls;    /* struct cq_device_call [block][parity][sender] */
    uint32_t done;     /* uint64_t [block][sender] */
    uint32_t packets;  /* 2 * CQ_UNIT_BYTES [block][parity][sender][thread] */
    uint32_t row_sums; /* uint64_t [block][CQ_ROW_SUMS] */
};

/* ---- Kernels' arguments ---- */

struct cq_launch {
    struct cq_device_call call;
    const char *in;
    char *out;
    uint64_t bytes;
    struct cq_shape shape;
    const char *multicast_in;
    char *multicast_out;
    int32_t type;
    uint32_t op;   /* 0 to move data unchanged */
    uint64_t gate; /* the rank's, while it is in a delegated call */

    /* The same for all of a communicator's calls. */
    int32_t rank, size;
    struct cq_control *control;
    struct cq_stream_board *board;
    const uint64_t *mappings; /* in host memory, [rank][CQ_SEGMENTS] */
    uint64_t timeout;         /* nanoseconds */
    struct cq_control_layout layout;
    bool is_on_one_gpu, may_take_turns;
};

struct cq_uneven_launch {
    struct cq_launch launch;
    struct cq_pair pair[CLIQ_MAX_HOST_RANKS];
};

struct cq_receive_launch {
    struct cq_launch launch; /* its shape gives the senders */
    int32_t count;
    struct cq_receipt receipt[CQ_PASSED_RECEIPTS];
};

struct cq_norm_launch {
    struct cq_launch launch; /* its bytes are those of one row */
    char *residual;
    const char *weight;
    uint64_t rows;
    uint32_t chunks;            /* of a row, in the fused kernel */
    uint32_t reciprocal_chunks; /* 2^16 / chunks, rounded up; exact as a divider for any block's number */
    float reciprocal_width, epsilon;
};
