#include "link/port.h"

#include <errno.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>

#include "base/clock.h"
#include "base/thread.h"

struct cq_port {
    _Atomic unsigned references;
    pthread_mutex_t lock;
    struct cq_port_user *users;
    int bell;
    pthread_t thread;
    struct cq_door door;
};

static void admit(void *context, int connection, const void *hello) {
    struct cq_port *port = context;
    struct cq_call_card card;
    bool is_taken = false;
    memcpy(&card, hello, sizeof card);
    pthread_mutex_lock(&port->lock);
    for (const struct cq_port_user *user = port->users; user && !is_taken; user = user->next)
        is_taken = memcmp(user->name, card.name, sizeof card.name) == 0 &&
                   user->answer(user->context, connection, &card);
    pthread_mutex_unlock(&port->lock);
    if (is_taken)
        return;
    cq_net_write(connection, &(unsigned char){CQ_NOT_HERE}, 1, 0);
    cq_close(&connection);
}

static void *attend(void *argument) {
    struct cq_port *port = argument;
    while (port->references)
        cq_door_attend(&port->door, port->bell, CQ_NEVER);
    return NULL;
}

static void destroy(struct cq_port *port) {
    cq_door_close(&port->door);
    cq_close(&port->bell);
    free(port);
}

cliq_status cq_port_open(const struct cq_id *id, struct cq_endpoint *endpoint, struct cq_port **result) {
    struct cq_port *port = calloc(1, sizeof *port);
    if (!port)
        return cq_fail_memory("a TCP port");
    port->references = 1;
    pthread_mutex_init(&port->lock, NULL);
    port->door = (struct cq_door){CQ_NO_FD, *id, false, sizeof(struct cq_call_card), admit, port};
    port->bell = eventfd(0, EFD_CLOEXEC);
    cliq_status status = port->bell < 0 ? cq_fail_system(errno, "make a descriptor")
                                        : cq_net_listen(endpoint, &port->door.listener);
    if (status == CLIQ_PENDING)
        status = CQ_FAIL(CLIQ_ERR_LIMIT, "no TCP port is free; see net.ipv4.ip_local_port_range");
    if (status == CLIQ_OK)
        status = cq_thread_start("cliq-port", attend, port, &port->thread);
    if (status == CLIQ_OK)
        *result = port;
    else
        destroy(port);
    return status;
}

void cq_port_retain(struct cq_port *port) {
    port->references++;
}

void cq_port_release(struct cq_port *port) {
    if (!port || --port->references > 0)
        return;
    eventfd_write(port->bell, 1);
    pthread_join(port->thread, NULL);
    destroy(port);
}

void cq_port_add_user(struct cq_port *port, struct cq_port_user *user) {
    pthread_mutex_lock(&port->lock);
    user->next = port->users;
    port->users = user;
    pthread_mutex_unlock(&port->lock);
}

void cq_port_remove_user(struct cq_port *port, const struct cq_port_user *user) {
    pthread_mutex_lock(&port->lock);
    for (struct cq_port_user **link = &port->users; *link; link = &(*link)->next) {
        if (*link == user) {
            *link = user->next;
            break;
        }
    }
    pthread_mutex_unlock(&port->lock);
}
