/* The rendezvous of ranks on several hosts. A thread of one process keeps a desk, at which each rank leaves
 * its card, and gets all ranks' cards or the first error.
 *
 * For N ranks that is N hellos and N replies. The desk holds at most CQ_WAITING_ROOM of them at once, and
 * tells the others to call again, so it needs under 400 descriptors for any N. A rank needs 32 at most. */
#pragma once

#include "boot/door.h"
#include "boot/star.h"

enum { CQ_WAITING_ROOM = 256, CQ_MOST_RANKS_ON_HOSTS = 1 << 16 };

struct cq_card {
    uint64_t host;
    struct cq_endpoint endpoint; /* of the rank's port */
    uint8_t is_chosen;           /* its address comes from CLIQ_INTERFACE */
    uint8_t unused[5];
};

/* Starts a desk on the first free one of the venue's ports. If the venue has none, it is filled in. A desk
 * that does not `stay` ends after one communicator. */
cliq_status cq_desk_open(const struct cq_id *id, bool stays, struct cq_venue *venue);

/* `own` is this rank's status so far; the result is a shared verdict. `cards` has room for all ranks', and is
 * only needed if `own` is CLIQ_OK. */
cliq_status cq_desk_visit(const struct cq_seat *seat, cliq_status own, uint16_t port, struct cq_card *cards);

/* ---- Between the two ---- */

/* The fields up to `size` stay the same in every version, and so does the reply. */
struct cq_desk_hello {
    struct cq_password password;
    int32_t rank, size;
    int32_t status;
    uint64_t visit; /* random: tells a rank's next communicator from its calling again */
    uint64_t time_left;
    struct cq_card card;
    struct cq_settings settings;
    char message[300];
};
_Static_assert(sizeof(struct cq_desk_hello) <= CQ_MOST_HELLO_BYTES, "the door must hear all of it");

/* After CLIQ_OK come the cards. CLIQ_PENDING means "call again". */
struct cq_desk_reply {
    int32_t status;
    char message[CQ_MESSAGE_MAX];
};
