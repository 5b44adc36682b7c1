/* What the wire's own files share. Everything here is used under the wire's lock, and waits for nothing. */
#pragma once

#include "boot/keeper.h"
#include "link/wire.h"

enum cq_frame_kind {
    CQ_WHOLE = 1,   /* a message */
    CQ_OFFER,       /* announces one */
    CQ_ACCEPT,      /* asks for `bytes` of that */
    CQ_BODY,        /* the next piece of those */
    CQ_CREDIT_NOTE, /* only the credit, which every frame carries */
    CQ_STILL_IN,    /* the sender has long been waiting in this call */
    CQ_FAULT_NOTE,  /* a cliq_fault */
    CQ_CRASH_NOTE,  /* rank `tag` has crashed */
    CQ_FAREWELL,    /* `tag` is 1 if it freed the communicator, and 0 if it exited */

    /* One-sided. `id` is the window, and `bytes` the offset. */
    CQ_WRITE_HERE,
    CQ_READ, /* `operand` bytes; with none it only asks for an answer */
    CQ_ADD,
    CQ_SWAP,
    CQ_ANSWER,        /* to the oldest of those three */
    CQ_SIGNAL_NOTE,   /* `tag` is the channel */
    CQ_NOTICE_NOTE,   /* `operand` is the notice */
    CQ_NOTICES_TAKEN, /* half of CQ_MOST_NOTICES more */
};

/* Followed by `length` bytes. Hosts are taken to be little-endian, as all that cliq runs on are. */
struct cq_frame {
    uint8_t kind;
    uint8_t is_of_call; /* then `tag` is the collective's number */
    uint16_t unused;
    uint32_t length;
    int32_t tag;
    uint32_t id;
    uint64_t bytes;
    uint64_t credit; /* all that the sender has given back so far */
    union {
        struct cq_signature call;
        uint64_t operand;
    };
};

enum { CQ_LONGEST_FRAME = 512 << 10, CQ_CALLS_REMEMBERED = 16 };

struct cq_outgoing {
    struct cq_node node;
    struct cq_frame frame;
    const char *data;
    size_t written;           /* of the frame and its data */
    struct cq_transfer *send; /* whose data it is, or NULL */
    struct cq_access *access; /* likewise */
    char kept[];              /* data of its own */
};

struct cq_question {
    struct cq_node node;
    struct cq_access *access;
    char *answer;
    size_t bytes;
};

struct cq_greeting {
    struct cq_rail_address address[CQ_MOST_RAILS];
    uint8_t fabric, rails;
};

/* All NULL unless the peer shares memory with this rank. */
struct cq_pipes {
    struct cq_pipe *in, *out;
    size_t capacity;
    const atomic_bool *is_peer_asleep;
};

/* The latest put to device memory on a rail, unless `exposure` is NULL. */
struct cq_probe {
    const struct cq_exposure *exposure;
    uint64_t address;
};

enum cq_line_state {
    CQ_NO_LINE,
    CQ_REDIALLING, /* at `redial_at` */
    CQ_DIALLING,
    CQ_ASKING,
    CQ_EXPECTING, /* calls have crossed, and the peer's stands */
    CQ_MISSING,   /* it has gone before a line was open; until `redial_at`, others may yet tell why */
    CQ_GREETING,
    CQ_OPEN, /* with rails, even until `redial_at` after its socket has closed */
    CQ_ENDED,
};

enum cq_presence { CQ_PRESENT, CQ_EXITED, CQ_LEFT, CQ_CRASHED };

struct cq_peer {
    int rank;
    struct cq_peer *next; /* of those that this rank has dealt with */
    enum cq_line_state state;
    enum cq_presence farewell; /* what it has said or seems to have done; it counts once the line has ended */
    int fd;
    uint32_t watched_events;
    uint64_t redial_at, next_look;

    struct cq_list outgoing;
    bool is_writing, cannot_write;
    uint64_t bytes_written;
    struct cq_list offered, accepted; /* sends, and receives, whose bodies are still to go */
    uint32_t next_id;
    uint64_t blocked_since;                /* 0 unless sends have been waiting since then */
    uint64_t credit_used, credit_returned; /* of sends to it */
    uint64_t credit_earned, credit_told;   /* of its sends */

    /* The frame that is coming in. Its data goes to `target` while there is room, and is dropped after that.
     */
    struct cq_frame frame;
    size_t frame_heard, still_to_come, room;
    char *target;
    struct cq_transfer *filling;
    cliq_message *storing;
    struct cq_exposure *writing_to;

    struct cq_pipes pipes;
    int rails;
    struct cq_rail *rail[CQ_MOST_RAILS];
    union { /* what comes on the socket of a line with rails */
        struct cq_greeting greeting;
        cliq_fault fault;
    };
    size_t heard_on_socket;
    uint64_t broken_since;
    bool has_told_on_socket;

    /* One-sided operations on the peer. */
    struct cq_list to_issue, issued, questions;
    uint64_t accessing_since; /* 0 unless they have made no progress since then */
    size_t bytes_asked, striped, notices_out, notices_taken;
    /* Puts that have not been flushed. */
    bool has_framed_puts;
    unsigned written_rails;
    struct cq_probe probe[CQ_MOST_RAILS];
};

struct cq_wire {
    struct cq_group *group;
    struct cq_id id;
    int rank, size;
    const struct cq_card *cards;
    struct cq_port *port;
    const struct cq_adapters *adapters;
    const struct cq_region *pipes;
    struct cq_port_user port_user;
    struct cq_chore chore;
    struct cq_examiner examiner;
    size_t credit, eager_most;

    pthread_mutex_t lock;
    struct cq_peer **peer; /* by rank; NULL until needed */
    struct cq_peer *peers;
    uint8_t *presence; /* by rank */
    struct cq_diary_series
        *heard; /* by rank: its latest collective to reach this one; the port reads it too */
    int first_crashed, absent;
    bool is_set_up, has_failed, is_closed, was_freed;
    struct cq_matching matching[2]; /* the program's, and the collectives' */
    uint32_t call_number;
    struct cq_signature calls[CQ_CALLS_REMEMBERED];
    uint64_t deserted_since;
    struct cq_exposure *exposures;
    struct cq_list notices;

    int epoll, bell;
    pthread_t thread;
    bool has_thread, is_thread_resting;
    pthread_cond_t changed, thread_needed;
    int spinners, sleepers;
    size_t in_background;
    uint64_t waits; /* that have begun; while this grows, the thread keeps out of the way */
    char incoming[32 << 10];
};

static inline int32_t cq_call_tag(uint32_t number) {
    return (int32_t)(number & INT32_MAX);
}

/* ---- wire.c: waiting ---- */

struct cq_vigil {
    /* Returns whether the wait is over. */
    bool (*check)(struct cq_wire *wire, const struct cq_vigil *vigil);
    struct cq_transfer *transfer[2]; /* either may be NULL */
    int from, tag;                   /* of a probe or a signal; `from` is also where news is likeliest */
    bool is_patient;
    void *context;
};

/* This does wait, and lets go of the lock meanwhile. Returns false if `span` has passed first. */
bool cq_wire_keep_vigil(struct cq_wire *wire, const struct cq_vigil *vigil, uint64_t span);
cliq_status cq_wire_check_open(struct cq_wire *wire);

/* ---- wire_lines.c: connections ---- */

/* Starts to connect if that has not been done. NULL after a fault. */
struct cq_peer *cq_wire_peer(struct cq_wire *wire, int rank);
/* For the port; it takes the lock itself. `context` is the wire. */
bool cq_wire_answer(void *context, int connection, const struct cq_call_card *card);
void cq_wire_hang_up(struct cq_wire *wire, struct cq_peer *peer);
void cq_wire_redial(struct cq_wire *wire, struct cq_peer *peer, uint64_t now);
/* When it is next due; CQ_NEVER if it is not. */
uint64_t cq_wire_redial_time(const struct cq_peer *peer);
void cq_wire_watch(struct cq_wire *wire, struct cq_peer *peer, uint32_t events);
/* The peer's end of an open line has closed, or its host has dropped off the network. */
void cq_wire_lose_socket(struct cq_wire *wire, struct cq_peer *peer);
/* These return whether anything moved. The first two look at pipes and rails, which takes no system call; the
 * last serves the sockets too. */
bool cq_wire_poll_line(struct cq_wire *wire, struct cq_peer *peer);
bool cq_wire_poll_lines(struct cq_wire *wire);
bool cq_wire_serve(struct cq_wire *wire);

/* ---- wire_bytes.c: frames as a stream of bytes ---- */

/* Queues a frame, and writes what the line takes. Without `send`, the data is copied. */
void cq_wire_post(struct cq_wire *wire, struct cq_peer *peer, struct cq_frame frame, const void *data,
                  struct cq_transfer *send);
/* False after a fault. */
bool cq_wire_post_for_access(struct cq_wire *wire, struct cq_peer *peer, struct cq_frame frame,
                             const void *data, struct cq_access *access);
/* The same in two steps, for a caller that fills in the data. NULL after a fault. */
struct cq_outgoing *cq_wire_make_frame(struct cq_wire *wire, struct cq_frame frame);
void cq_wire_queue(struct cq_wire *wire, struct cq_peer *peer, struct cq_outgoing *outgoing);
/* Issues and writes all that can go now. */
void cq_wire_write(struct cq_wire *wire, struct cq_peer *peer);
/* Drops what is queued, but for the rest of a frame that has been begun. Their sends end with `status`. */
void cq_wire_drop_outgoing(struct cq_wire *wire, struct cq_peer *peer, cliq_status status);
/* Returns whether anything moved. */
bool cq_wire_read_socket(struct cq_wire *wire, struct cq_peer *peer);
void cq_wire_take_bytes(struct cq_wire *wire, struct cq_peer *peer, const char *bytes, size_t count);

/* ---- wire_pipes.c ---- */

void cq_wire_find_pipes(const struct cq_wire *wire, struct cq_peer *peer);
/* For the wire's thread, which polls once more before it does sleep. */
void cq_wire_note_sleep(const struct cq_wire *wire, bool is_asleep);
/* Returns how many bytes it took. */
size_t cq_wire_write_pipe(struct cq_peer *peer, const struct iovec *parts, size_t count);
/* Returns whether anything moved. */
bool cq_wire_read_pipe(struct cq_wire *wire, struct cq_peer *peer);
/* Returns false if the socket has closed. */
bool cq_wire_hear_waking(struct cq_wire *wire, const struct cq_peer *peer);

/* ---- wire_rails.c ---- */

void cq_wire_greet(struct cq_wire *wire, struct cq_peer *peer);
/* CLIQ_PENDING until the line is ready, with rails or without; an error if the socket has closed. */
cliq_status cq_wire_hear_greeting(struct cq_wire *wire, struct cq_peer *peer);
/* Returns false if the socket has closed. */
bool cq_wire_hear_on_socket(struct cq_wire *wire, struct cq_peer *peer);
/* Gives the rank a rail to its own card, or raises a fault. */
bool cq_wire_loop_back(struct cq_wire *wire, struct cq_peer *self);
void cq_wire_drop_rails(struct cq_peer *peer);
/* Returns whether anything moved. */
bool cq_wire_poll_rails(struct cq_wire *wire, struct cq_peer *peer);
/* News that comes after this makes an adapter's descriptor readable. */
void cq_wire_arm_rails(const struct cq_wire *wire);
/* Whether all that can reach the peer's card has done so. */
bool cq_wire_settle_rails(const struct cq_peer *peer);
/* Raises the fault of a rail that has stopped, and tells the peer of any fault then. */
void cq_wire_check_rails(struct cq_wire *wire, struct cq_peer *peer, uint64_t now);

/* ---- wire_access.c and wire_target.c: one-sided operations ---- */

void cq_wire_start_access(struct cq_wire *wire, struct cq_access *access);
/* Only for cq_wire_write. */
void cq_wire_issue(struct cq_wire *wire, struct cq_peer *peer);
/* One of its unfinished parts is done. */
void cq_wire_advance_access(struct cq_wire *wire, struct cq_peer *peer, struct cq_access *access);
/* No answer or completion will touch an access any more. */
void cq_wire_forget_accesses(struct cq_peer *peer);
/* For a peer that has ended well, and so has seen all the puts that it wanted. */
void cq_wire_excuse_flushes(struct cq_wire *wire, struct cq_peer *peer);
void cq_wire_begin_access_frame(struct cq_wire *wire, struct cq_peer *peer);
void cq_wire_end_access_frame(struct cq_wire *wire, struct cq_peer *peer, cliq_message *stored);
void cq_wire_hear_notice(struct cq_wire *wire, struct cq_peer *peer, uint32_t value);

/* ---- wire_frames.c: what frames mean ---- */

void cq_wire_start_send(struct cq_wire *wire, struct cq_transfer *send, bool is_of_call);
void cq_wire_start_receive(struct cq_wire *wire, struct cq_transfer *receive, bool is_of_call,
                           cliq_message *claimed);
void cq_wire_finish(struct cq_wire *wire, struct cq_transfer *transfer, cliq_status status);
/* A frame of a send has been written. */
void cq_wire_sent(struct cq_wire *wire, struct cq_peer *peer, struct cq_transfer *send, size_t length);
void cq_wire_refuse_frame(struct cq_wire *wire, const struct cq_peer *peer);
/* Keeps the data of the frame that is coming in the heap. */
void cq_wire_store(struct cq_wire *wire, struct cq_peer *peer, cliq_envelope envelope);
/* A frame's head has come, and then all of it. */
void cq_wire_begin_frame(struct cq_wire *wire, struct cq_peer *peer);
void cq_wire_end_frame(struct cq_wire *wire, struct cq_peer *peer);
/* Raises a fault unless a peer's call is this rank's of that number, or still to come here. */
void cq_wire_compare_call(struct cq_wire *wire, int rank, int32_t tag, struct cq_signature theirs);

/* ---- wire_faults.c ---- */

/* Nothing more can come from that rank. */
void cq_wire_note_absence(struct cq_wire *wire, int rank, enum cq_presence presence);
/* Raises a fault if a receive from there is in vain; `is_patient` excuses ranks that ended well. */
bool cq_wire_check_source(struct cq_wire *wire, int from, bool is_patient, const char *call);
/* Looks for transfers that wait in vain or too long. */
void cq_wire_sweep(struct cq_wire *wire, uint64_t now);
/* If the communicator has a fault: passes it on, once, and ends every transfer. */
void cq_wire_heed_fault(struct cq_wire *wire);
void cq_wire_fail_all(struct cq_wire *wire, cliq_status status);
void cq_wire_tell_all(struct cq_wire *wire, struct cq_frame frame, const void *data);
/* Raises what a peer has reported. */
void cq_wire_adopt_fault(struct cq_wire *wire, const void *bytes);
/* These two need no lock. The first answers the port's calls that ask for no line. The second is the group's
 * examiner, and waits. `context` is the wire. */
void cq_wire_answer_errand(struct cq_wire *wire, int connection, int purpose);
void cq_wire_examine(void *context, struct cq_laggards *late);
/* Raises the thread's error as this rank's fault. */
void cq_wire_raise_own(struct cq_wire *wire, cliq_status status);
struct cq_phrase cq_wire_call_phrase(const struct cq_wire *wire);
