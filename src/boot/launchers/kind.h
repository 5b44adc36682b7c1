/* What cliq needs from each kind of launcher, and what their implementations share. */
#pragma once

#include "base/clock.h"
#include "boot/ancestry.h"
#include "boot/star.h"

/* How long a launcher gets to take a request to end the job, or a farewell. */
#define CQ_LAUNCHER_PATIENCE (5 * CQ_SECOND)

struct cq_ending {
    int code;
    const char *message;
};

struct cq_launcher {
    const char *marker;         /* a variable that it sets for every rank */
    const char *local_ranks[2]; /* the first of these that is set gives the rank on this host */
    /* Whether the marker is meant for this process. */
    bool (*applies)(const struct cq_origin *marker);
    cliq_status (*find_seat)(struct cq_seat *seat);
    cliq_status (*end_job)(const struct cq_ending *ending);
};

extern const struct cq_launcher cq_cliq_run, cq_torchrun, cq_pmix, cq_pmi, cq_srun;

/* Whether the variable was set by the Slurm daemon that starts tasks, or carried there from elsewhere. */
bool cq_came_through_slurm(const struct cq_origin *origin);

/* The variable as a number from 0 to INT_MAX; -1 if it is unset or anything else. */
int cq_variable_number(const char *variable);
cliq_status cq_seat_from_variables(struct cq_seat *seat, const char *launcher, const char *rank,
                                   const char *size);
/* For rank 0 of a launcher that can pass on a secret: makes the id, and the text to pass on. */
cliq_status cq_seat_invite(bool spans_hosts, struct cq_seat *seat, struct cq_id_text *invitation);

/* For launchers that cannot share a secret: an id that follows from the user and from the variables, a list
 * that ends in NULL. Only the check of the peer's user then keeps strangers out. */
void cq_id_from_variables(const char *const *variables, struct cq_id *id);
/* Likewise on several hosts, where the token comes from CLIQ_TOKEN. One rank of `first_host` keeps the desk,
 * on a port that follows from the variables. */
cliq_status cq_seat_at_host(const char *launcher, const char *const *variables, const char *first_host,
                            bool keeps_desk, struct cq_seat *seat);

/* The outcome of an exchange with a launcher that a process can make only once. Ids can be used again. */
struct cq_kept_seat {
    bool is_known;
    cliq_status status;
    char message[CQ_MESSAGE_MAX];
    struct cq_seat seat;
};

/* The first call runs `exchange`, and later ones repeat its outcome. */
cliq_status cq_seat_once(struct cq_kept_seat *kept, cliq_status (*exchange)(struct cq_seat *),
                         struct cq_seat *seat);
