#include "boot/door.h"

#include <poll.h>
#include <string.h>
#include <sys/socket.h>

#include "base/clock.h"

static void forget(struct cq_door *door, size_t index) {
    memmove(&door->caller[index], &door->caller[index + 1], (--door->callers - index) * sizeof *door->caller);
}

static void drop(struct cq_door *door, size_t index) {
    cq_close(&door->caller[index].connection);
    forget(door, index);
}

/* Returns whether the caller is still to be heard. */
static bool hear(struct cq_door *door, size_t index) {
    struct cq_caller *caller = &door->caller[index];
    struct cq_password password;
    const ssize_t got =
        recv(caller->connection, caller->hello + caller->heard, door->hello_bytes - caller->heard, 0);
    if (got < 0 && cq_net_may_retry())
        return true;
    caller->heard += got > 0 ? (size_t)got : 0;
    memcpy(&password, caller->hello, sizeof password);
    /* Nothing is judged before the whole token has come, which would let it be guessed byte by byte. */
    const bool has_password = caller->heard >= sizeof password;
    const size_t needed =
        has_password && password.version != CQ_PROTOCOL_VERSION ? door->lasting_bytes : door->hello_bytes;
    if (got <= 0 || (has_password && (!cq_tokens_equal(&password.token, &door->id.token) || !needed))) {
        drop(door, index);
        return false;
    }
    if (caller->heard < needed)
        return true;
    door->admit(door->context, caller->connection, caller->hello);
    forget(door, index);
    return false;
}

/* A few at a time, so that a flood cannot push out a rank before it has been heard. */
static void accept_callers(struct cq_door *door) {
    for (int taken = 0; taken < CQ_MOST_CALLERS / 8; taken++) {
        int connection;
        const cliq_status status = cq_net_accept(door->listener, &connection);
        if (status > CLIQ_PENDING &&
            door->callers == 0) /* out of descriptors, and the listener stays readable */
            cq_nap(10 * CQ_MILLISECOND);
        if (status > CLIQ_PENDING ? door->callers > 0 : status == CLIQ_OK && door->callers == CQ_MOST_CALLERS)
            drop(door, 0);
        if (status != CLIQ_OK)
            return;
        if (door->greets)
            cq_net_write(connection, door->id.name, sizeof door->id.name, 0);
        door->caller[door->callers++] = (struct cq_caller){connection};
        hear(door, door->callers - 1);
    }
}

bool cq_door_attend(struct cq_door *door, int bell, uint64_t span) {
    struct pollfd watched[CQ_MOST_CALLERS + 2] = {{bell, POLLIN, 0}, {door->listener, POLLIN, 0}};
    const size_t callers = door->callers;
    for (size_t i = 0; i < callers; i++)
        watched[2 + i] = (struct pollfd){door->caller[i].connection, POLLIN, 0};
    const struct timespec length = cq_timespec(span);
    const int ready = ppoll(watched, 2 + callers, span == CQ_NEVER ? NULL : &length, NULL);
    if (ready <= 0)
        return ready < 0; /* it was stopped, say, and has not looked */
    for (size_t i = 0, index = 0; i < callers; i++)
        index += !watched[2 + i].revents || hear(door, index);
    if (watched[1].revents)
        accept_callers(door);
    return ready > (watched[0].revents != 0);
}

void cq_door_close(struct cq_door *door) {
    while (door->callers)
        drop(door, door->callers - 1);
    cq_close(&door->listener);
}
