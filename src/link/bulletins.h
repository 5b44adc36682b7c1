/* Bulletins: each rank posts a record that the others can read, even after a fault and while it makes no
 * call. On one host it lies on the board. On several, the rank's port serves it, one connection for each
 * reading.
 *
 * Invariant: a reader gets whole records of a rank, in the order in which they were posted, but may miss
 * some. */
#pragma once

#include "boot/desk.h"
#include "boot/fault.h"
#include "link/port.h"

enum cq_standing {
    CQ_IS_THERE,
    CQ_IS_GONE,    /* certainly: it has died or freed the communicator. This is reported once. */
    CQ_IS_CUT_OFF, /* its host has long given no sign, but it may be alive */
};

enum { CQ_MOST_INQUIRIES = 32 };

struct cq_bulletins {
    struct cq_group *group;
    int rank, size;
    size_t bytes; /* of each: whole words, and on one host at most CQ_BULLETIN_WORDS */
    /* On several hosts; else NULL. */
    struct cq_port *port;
    const struct cq_id *id;
    const struct cq_card *cards;
    bool are_diaries; /* in place of bulletins, and asked for once; see link/inquest.h */

    uint64_t *received;
    struct cq_source *sources; /* by rank */
    int next_rank, unasked;    /* in the present round of inquiries */
    uint64_t opened_at, next_round_at;
    int inquiries;
    struct cq_inquiry {
        int connection, rank;
        bool has_asked;
        uint64_t begun_at;
    } inquiry[CQ_MOST_INQUIRIES];
};

/* `bulletin` is NULL if there is none to be had. */
typedef void cq_reader(void *context, int rank, enum cq_standing standing, const void *bulletin);

/* These two need no opening. */
cliq_status cq_bulletins_post(const struct cq_bulletins *bulletins, const void *own);
/* This rank's latest; `own` must be zeroed. */
void cq_bulletins_recall(const struct cq_bulletins *bulletins, void *own);

/* It must be closed in any case. */
cliq_status cq_bulletins_open(struct cq_bulletins *bulletins);
void cq_bulletins_close(struct cq_bulletins *bulletins);
/* Passes on what can be had without waiting, this rank's own bulletin included. */
cliq_status cq_bulletins_read(struct cq_bulletins *bulletins, cq_reader *reader, void *context);
/* As cq_wait, for a `poll` that reads. */
cliq_status cq_bulletins_wait(struct cq_bulletins *bulletins, uint64_t span, cq_poll_fn *poll, void *context);
/* Lets a rank of another host know that it has been dropped, even one that only runs again later. */
void cq_bulletins_tell_dropped(const struct cq_bulletins *bulletins, int rank, bool with_its_host);
