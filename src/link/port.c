#include "link/port.h"

#include <errno.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>

#include "base/thread.h"
#include "base/wait.h"

#define LONGEST_CATCHING_UP (250 * CQ_MILLISECOND)

enum { MOST_ORPHANS = 16 };

struct posting {
    struct posting *next; /* an older one */
    unsigned char name[16];
    size_t bytes;
    void *bulletin;
};

struct cq_port {
    _Atomic unsigned references;
    pthread_mutex_t lock;
    struct cq_port_user *users;
    struct posting *postings;
    int bell;
    /* Requests to catch up. `met` takes a value of `asked` that was read before a look that found no call. */
    _Atomic uint32_t asked, met;
    pthread_t thread;
    struct cq_door door;
};

/* ---- Bulletins. All under the lock. ---- */

static bool has_user(const struct cq_port *port, const unsigned char name[16]) {
    const struct cq_port_user *user = port->users;
    while (user && memcmp(user->name, name, sizeof user->name) != 0)
        user = user->next;
    return user;
}

static struct posting *find_posting(struct cq_port *port, const unsigned char name[16], bool may_add) {
    struct posting *posting = port->postings;
    while (posting && memcmp(posting->name, name, sizeof posting->name) != 0)
        posting = posting->next;
    if (!posting && may_add && (posting = calloc(1, sizeof *posting))) {
        memcpy(posting->name, name, sizeof posting->name);
        posting->next = port->postings;
        port->postings = posting;
    }
    return posting;
}

static void forget_postings(struct cq_port *port, int orphans_kept, const unsigned char *name) {
    for (struct posting **link = &port->postings, *posting; (posting = *link);) {
        const bool is_named = name && memcmp(posting->name, name, sizeof posting->name) == 0;
        if (!is_named && (has_user(port, posting->name) || orphans_kept-- > 0)) {
            link = &posting->next;
            continue;
        }
        *link = posting->next;
        free(posting->bulletin);
        free(posting);
    }
}

static void serve_bulletin(struct cq_port *port, int connection, const struct cq_call_card *card) {
    const struct posting *posting = find_posting(port, card->name, false);
    const unsigned char answer = (has_user(port, card->name) ? CQ_IS_MEMBER : 0) |
                                 (posting && posting->bulletin ? CQ_HAS_BULLETIN : 0);
    if (cq_net_write(connection, &answer, 1, 0) && posting)
        cq_net_write(connection, posting->bulletin, posting->bytes, 0);
    cq_close(&connection);
}

/* ---- The port ---- */

static void admit(void *context, int connection, const void *hello) {
    struct cq_port *port = context;
    struct cq_call_card card;
    memcpy(&card, hello, sizeof card);
    bool is_taken = card.from == CQ_ASKS_FOR_BULLETIN;
    pthread_mutex_lock(&port->lock);
    if (is_taken)
        serve_bulletin(port, connection, &card);
    for (const struct cq_port_user *user = port->users; user && !is_taken; user = user->next)
        is_taken = memcmp(user->name, card.name, sizeof card.name) == 0 &&
                   user->answer(user->context, connection, &card);
    pthread_mutex_unlock(&port->lock);
    if (is_taken)
        return;
    cq_net_write(connection, &(unsigned char){card.from == CQ_ASKS_FOR_DIARIES ? 0 : CQ_NOT_HERE}, 1, 0);
    cq_close(&connection);
}

static void *attend(void *argument) {
    struct cq_port *port = argument;
    while (port->references) {
        const uint32_t asked = port->asked;
        if (cq_door_attend(&port->door, port->bell, asked == port->met ? CQ_NEVER : 0))
            continue;
        if (atomic_exchange(&port->met, asked) != asked)
            cq_futex_wake(&port->met);
        eventfd_read(port->bell, &(eventfd_t){0});
    }
    return NULL;
}

static void destroy(struct cq_port *port) {
    forget_postings(port, 0, NULL);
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
    port->bell = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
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

void cq_port_catch_up(struct cq_port *port) {
    if (!port || pthread_equal(pthread_self(), port->thread))
        return;
    const uint32_t ticket = ++port->asked;
    const uint64_t deadline = cq_deadline(LONGEST_CATCHING_UP);
    eventfd_write(port->bell, 1);
    for (uint32_t met; (int32_t)((met = port->met) - ticket) < 0 && cq_now() < deadline;)
        cq_futex_wait(&port->met, met, cq_time_left(deadline));
}

void cq_port_add_user(struct cq_port *port, struct cq_port_user *user) {
    pthread_mutex_lock(&port->lock);
    forget_postings(port, MOST_ORPHANS, user->name); /* a subset may have had the name before */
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

cliq_status cq_port_post(struct cq_port *port, const unsigned char name[16], const void *bulletin,
                         size_t bytes) {
    pthread_mutex_lock(&port->lock);
    struct posting *posting = find_posting(port, name, true);
    const bool has_room = posting && (posting->bulletin || (posting->bulletin = malloc(bytes)));
    if (has_room)
        memcpy(posting->bulletin, bulletin, posting->bytes = bytes);
    pthread_mutex_unlock(&port->lock);
    return has_room ? CLIQ_OK : cq_fail_memory("a bulletin");
}

void cq_port_recall(struct cq_port *port, const unsigned char name[16], void *bulletin) {
    pthread_mutex_lock(&port->lock);
    const struct posting *posting = find_posting(port, name, false);
    if (posting && posting->bulletin)
        memcpy(bulletin, posting->bulletin, posting->bytes);
    pthread_mutex_unlock(&port->lock);
}
