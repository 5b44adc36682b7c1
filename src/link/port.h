/* A rank's listening TCP port, which its world shares with all the communicators made from that. A thread
 * hands each caller to the communicator that it asks for. */
#pragma once

#include "boot/door.h"

struct cq_call_card {
    struct cq_password password;
    unsigned char name[16]; /* of the communicator */
    int32_t from, to;
};

/* The one byte with which a call is answered. */
enum cq_answer { CQ_WELCOME = 1, CQ_NOT_HERE, CQ_CALLS_CROSSED };

struct cq_port_user {
    unsigned char name[16];
    /* Answers the call and takes over the connection, or returns false. */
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
