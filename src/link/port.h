/* A rank's listening TCP port, which its world shares with all the communicators made from that. A thread
 * hands each caller to the communicator that it asks for. */
#pragma once

#include "boot/door.h"

struct cq_call_card {
    struct cq_password password;
    unsigned char name[16]; /* of the communicator */
    int32_t from, to;
};

/* In place of `from`, for calls that ask for no line; see link/bulletins.h. */
enum { CQ_ASKS_FOR_BULLETIN = -1, CQ_ASKS_FOR_DIARIES = -2, CQ_DROPS_RANK = -3, CQ_DROPS_HOST = -4 };
/* The first two are answered by a byte of these bits, the record if there is one, and a hang-up. */
enum { CQ_IS_MEMBER = 1, CQ_HAS_BULLETIN = 2 };

/* The one byte with which a call is answered. */
enum cq_answer { CQ_WELCOME = 1, CQ_NOT_HERE, CQ_CALLS_CROSSED };

struct cq_port_user {
    unsigned char name[16];
    /* Answers the call and takes over the connection, or returns false. It also gets the calls that ask
     * for diaries and that drop. */
    bool (*answer)(void *context, int connection, const struct cq_call_card *card);
    void *context;
    struct cq_port_user *next;
};

struct cq_port;

/* Listens on `endpoint`, and fills in its port. */
cliq_status cq_port_open(const struct cq_id *id, struct cq_endpoint *endpoint, struct cq_port **result);
void cq_port_retain(struct cq_port *port);
/* NULL is accepted. */
void cq_port_release(struct cq_port *port);

void cq_port_add_user(struct cq_port *port, struct cq_port_user *user);
/* Afterwards its `answer` is neither running nor called again. */
void cq_port_remove_user(struct cq_port *port, const struct cq_port_user *user);

/* Returns once the calls that had come have been answered, or after a quarter of a second. NULL is accepted.
 */
void cq_port_catch_up(struct cq_port *port);

/* A communicator's bulletin always has the same size. Those of the last few that were freed are still served.
 */
cliq_status cq_port_post(struct cq_port *port, const unsigned char name[16], const void *bulletin,
                         size_t bytes);
/* Leaves `bulletin` alone if none has been posted. */
void cq_port_recall(struct cq_port *port, const unsigned char name[16], void *bulletin);
