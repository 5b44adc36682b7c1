/* Tagged messages between the ranks of one host, over a ring for each ordered pair.
 *
 * A short message is sent at once, and waits in the receiver's heap if no receive wants it yet. That costs
 * the sender credit, which it gets back when the message is received. A long message, or one without credit,
 * is only offered, and its body follows once a receive has accepted it. So memory stays bounded, and no
 * message is stuck behind one that nobody wants.
 *
 * Ranks that take turns on a processor would switch at every lap of the ring, so there an offer also lends
 * the sender's buffer. Invariant: a sender takes it back only when told that all is read, or after it has
 * raised or seen a fault, or has gone. So what was read counts if, after a fence, there is no fault and the
 * sender is there.
 *
 * One lock guards a rank's side. Whichever thread waits moves all of the rank's messages; when none does, a
 * courier thread moves those of background transfers. */
#pragma once

#include "boot/mailbox.h"
#include "link/matching.h"
#include "link/ring.h"
#include "memory/remote.h"
#include "reduce/kernel.h"

struct cq_channel {
    struct cq_ring out, in;
    struct cq_list to_write;  /* sends, in order */
    struct cq_list offered;   /* sends that wait to be accepted */
    struct cq_list to_accept; /* receives that have yet to tell the sender */
    struct cq_list accepted;  /* receives whose bodies will come, in this order */
    /* Where the cells now coming in belong: at most one of these is set. */
    struct cq_transfer *filling;
    cliq_message *storing;
    size_t still_to_come;

    uint64_t credit_used, credit_seen;
    uint32_t next_id;
    uint64_t blocked_since; /* 0 unless sends have been waiting since then */
};

struct cq_messages {
    struct cq_group *group;
    struct cq_wire *wire; /* on several hosts, this carries the messages, and the rest is unused */
    pthread_mutex_t lock;
    struct cq_channel *channels;
    cq_ranks connected; /* to which this rank has a ring */
    cq_ranks writing;   /* channels with something to write */
    int last_read;      /* the channel, so that each gets its turn */
    struct cq_matching matching;
    uint64_t deserted_since;
    bool is_closed;

    char *memory;
    int fd;
    size_t ring_bytes, credit, eager_most, stream_from;
    cq_copy_fn *stream;
    const struct cq_remote *remote;
    bool lends;

    int waiters;
    size_t in_background;
    bool has_courier;
    pthread_t courier;
    pthread_cond_t courier_needed;
};

/* A step of set-up; returns a shared verdict. Receives from `stream_from` bytes on are stored with `stream`.
 */
cliq_status cq_messages_create(struct cq_messages *messages, struct cq_mailbox *mailbox,
                               const struct cq_remote *remote, cq_copy_fn *stream, size_t stream_from);
/* After the rank has left its group: cancels all transfers, and refuses new ones. */
void cq_messages_close(struct cq_messages *messages);
void cq_messages_destroy(struct cq_messages *messages);

/* These return when a transfer is done, or has begun if it is a background one. After an error from the
 * latter, on_done is not called. `claimed` is NULL for a receive that has yet to find its message. */
cliq_status cq_send(struct cq_messages *messages, struct cq_transfer *transfer);
cliq_status cq_receive(struct cq_messages *messages, struct cq_transfer *transfer, cliq_message *claimed);

/* Moves messages until a background transfer is done, or `span` has passed; returns whether it is done. */
bool cq_transfer_await(struct cq_messages *messages, struct cq_transfer *transfer, uint64_t span);
void cq_transfer_cancel(struct cq_messages *messages, struct cq_transfer *transfer);

/* Sets the message aside if `claimed` is not NULL. */
cliq_status cq_probe(struct cq_messages *messages, int from, int tag, uint64_t span, cliq_envelope *envelope,
                     cliq_message **claimed);
