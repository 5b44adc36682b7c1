#include "link/port.c" /* NOLINT(bugprone-suspicious-include) */

#include <sys/socket.h>

#include "fuzz.h"

static bool decline(void *context, int connection, const struct cq_call_card *card) {
    (void)context;
    MUST(connection >= 0 && card->password.version == CQ_PROTOCOL_VERSION &&
         cq_tokens_equal(&card->password.token, &(struct cq_token){{0}}));
    return false;
}

/* A caller at the door, whose token is all zeros. */
void fuzz_port(struct input input) {
    static struct cq_port port = {
        .lock = PTHREAD_MUTEX_INITIALIZER,
        .door = {CQ_NO_FD, .hello_bytes = sizeof(struct cq_call_card), admit, &port}};
    struct cq_port_user user = {.answer = decline};
    int pair[2];
    cq_port_add_user(&port, &user);
    MUST(cq_port_post(&port, (unsigned char[16]){input.left % 2}, &user, sizeof user) == CLIQ_OK);
    make_pair(SOCK_STREAM, input.bytes, input.left, pair);
    port.door.caller[port.door.callers++] = (struct cq_caller){pair[0]};
    while (port.door.callers)
        cq_door_attend(&port.door, CQ_NO_FD, 0);
    cq_port_remove_user(&port, &user);
    forget_postings(&port, 0, NULL);
    cq_close(&pair[1]);
}
