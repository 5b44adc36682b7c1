/* Messages and one-sided operations for a communicator on several hosts: over TCP or RDMA, and pipes within a
 * host. The program's messages and the collectives' are matched apart.
 *
 * As in shared memory, a short message goes at once against credit, and a long one is only offered until a
 * receive accepts it. So a rank can always read on, and news of a fault is never stuck behind data that
 * nobody wants.
 *
 * Two ranks connect when one first needs the other. Ranks also connect in a binary tree, so that each one's
 * death is seen; that and every fault are passed on over all connections. A rank that leaves says so first.
 *
 * One lock guards a rank's side. A thread that waits moves the data itself for a while, and then sleeps and
 * leaves that to the wire's own thread. */
#pragma once

#include "boot/desk.h"
#include "link/access.h"
#include "link/port.h"

struct cq_wire;

/* All must outlive the wire. */
struct cq_wire_means {
    const struct cq_card *cards;
    struct cq_port *port;
    const struct cq_adapters *adapters;
    const struct cq_region *pipes; /* may be NULL */
};

/* A step of set-up among this host's ranks, which returns their verdict. */
cliq_status cq_wire_make_pipes(struct cq_region *pipes, struct cq_mailbox *mailbox, cliq_status own);
/* `group` holds this host's ranks, and the communicator's fault. Once `*result` is set it must be closed and
 * destroyed, even after an error. */
cliq_status cq_wire_create(struct cq_group *group, const struct cq_id *id, int rank, int size,
                           struct cq_wire_means means, struct cq_wire **result);
/* Waits for this rank's lines of the tree; after a fault, a few seconds at most. From now on, a peer that
 * does not know the communicator has left it, and is not still on its way. */
void cq_wire_end_set_up(struct cq_wire *wire);
/* Cancels all transfers, and leaves. Waits a few seconds at most for what was sent to reach the peers' hosts.
 */
void cq_wire_close(struct cq_wire *wire);
/* After the keeper has stopped. NULL is accepted. */
void cq_wire_destroy(struct cq_wire *wire);

/* As their namesakes in link/messages.h. */
cliq_status cq_wire_send(struct cq_wire *wire, struct cq_transfer *transfer);
cliq_status cq_wire_receive(struct cq_wire *wire, struct cq_transfer *transfer, cliq_message *claimed);
bool cq_wire_await(struct cq_wire *wire, struct cq_transfer *transfer, uint64_t span);
void cq_wire_cancel(struct cq_wire *wire, struct cq_transfer *transfer);
cliq_status cq_wire_probe(struct cq_wire *wire, int from, int tag, uint64_t span, cliq_envelope *envelope,
                          cliq_message **claimed);

/* Starts the next collective. Every piece of it carries its number and its signature, which the receiver
 * checks. */
cliq_status cq_wire_begin_call(struct cq_wire *wire, struct cq_signature call);
/* Sends a piece and receives one, at once; either may be NULL. A piece longer than its buffer is no error:
 * see the receive's envelope. Any error is a fault. */
cliq_status cq_wire_exchange(struct cq_wire *wire, struct cq_transfer *send, struct cq_transfer *receive);

/* Lets peers reach this rank's part of a window, until it is withdrawn. That may be done twice. */
void cq_wire_expose(struct cq_wire *wire, struct cq_exposure *exposure);
void cq_wire_withdraw(struct cq_wire *wire, struct cq_exposure *exposure);
/* As cq_wire_send. Device memory must be such that a card can move it. */
cliq_status cq_wire_access(struct cq_wire *wire, struct cq_access *access);
/* These are in vain once their source has crashed, or has ended unless they are patient. */
cliq_status cq_wire_await_signal(struct cq_wire *wire, const struct cq_access *wait, uint64_t span,
                                 bool is_patient);
/* The rank's bell rings for each notice. */
bool cq_wire_take_notice(struct cq_wire *wire, int *from, uint32_t *value);
/* A rank whose absence makes it vain to wait for anybody, or -1. Unless it `is_patient`, that may be one that
 * ended well. */
int cq_wire_find_deserter(struct cq_wire *wire, bool is_patient, bool *has_left);
