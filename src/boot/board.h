/* The memory that the ranks of one communicator share, apart from their data. */
#pragma once

#include <sched.h>
#include <stdalign.h>

#include "base/wait.h"
#include "boot/diary.h"
#include "boot/job.h"

#define CQ_PACKET_BYTES 32

/* One rank's word at one meeting, in a single cache line. See meet.h. */
struct cq_slot {
    alignas(CQ_APART) _Atomic uint64_t step;
    struct cq_signature signature;
    double scale; /* this rank's factor in a scaled sum */
    union {
        unsigned char bytes[CQ_PACKET_BYTES];
        uint64_t words[CQ_PACKET_BYTES / sizeof(uint64_t)];
    } packet;
};
_Static_assert(offsetof(struct cq_slot, packet) + CQ_PACKET_BYTES == CQ_LINE, "a slot is one cache line");

/* A rank's row in the topology table: written during set-up, then constant. */
struct cq_place {
    cpu_set_t processors;
    int processor_quota;
    size_t cache_bytes[3];
    struct cq_socket_name mailbox;
    struct cq_job_rank job_rank;
    int32_t pid;   /* only to be shown; it may be of another namespace */
    int32_t name;  /* the rank's number in the whole communicator */
    bool is_apart; /* the communicator has ranks on other hosts */
};

enum cq_letter_channel {
    CQ_USER_CHANNEL,
    CQ_LIBRARY_CHANNEL,
    CQ_STREAM_CHANNEL,   /* about the buffers of calls on streams */
    CQ_BLOCKING_CHANNEL, /* and of the other calls on device memory */
    CQ_CHANNELS
};

enum { CQ_BULLETIN_WORDS = 72 };

struct cq_member {
    alignas(CQ_APART) _Atomic uint32_t life; /* a robust futex; see keeper.h */
    _Atomic uint32_t has_left;
    _Atomic uint32_t has_exited_well; /* with status 0, though without leaving */
    struct cq_place place;
    cliq_fault fault;
    char failure[2][CQ_MESSAGE_MAX]; /* why it voted against, at an even and at an odd step */
    _Atomic uint32_t edition;        /* of the bulletin; see link/bulletins.c */
    _Atomic uint64_t bulletin[CQ_BULLETIN_WORDS];

    alignas(CQ_APART) struct cq_diary diary;

    alignas(CQ_APART) cq_bell bell; /* rung for whatever is addressed to this rank alone */
    _Atomic cq_ranks senders;       /* those that have begun to send it messages */
    /* Letters to this rank, counted by sender. */
    alignas(CQ_APART) _Atomic uint32_t letters_sent[CQ_CHANNELS][CQ_MAX_RANKS];
    _Atomic uint32_t letters_taken[CQ_CHANNELS][CQ_MAX_RANKS];
};

struct cq_board {
    /* 1 + the rank whose `fault` stands, or 0. A rank fills its own record and then swaps this from 0 with
     * release, so a reader that acquires it finds a whole record, even if that rank has died since. */
    _Atomic uint32_t fault_owner;
    _Atomic uint64_t abandoned_step; /* the first meeting that some rank left with an error, or 0 */
    _Atomic cq_ranks dropped;        /* those that a shrink has left behind */
    cq_bell bell;                    /* rung when a meeting is complete */
    struct cq_slot slot[2 * CQ_MAX_RANKS];
    struct cq_member member[];
};

/* Ranks keep the board's descriptor open, so that `cliq status` can find it by this label. */
#define CQ_BOARD_LABEL "cliq-board"

static inline size_t cq_board_bytes(int size) {
    return sizeof(struct cq_board) + (size_t)size * sizeof(struct cq_member);
}
