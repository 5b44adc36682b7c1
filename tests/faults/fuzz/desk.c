#include "boot/desk.c" /* NOLINT(bugprone-suspicious-include) */

#include <sys/socket.h>

#include "fuzz.h"

/* A series of hellos. Only the start of each one's settings and message comes from the input. */
void fuzz_desk(struct input input) {
    static struct desk desk;
    struct round *round = &desk.round;
    int pairs[8][2];
    size_t count = 0;
    for (; input.left && count < CQ_COUNT_OF(pairs); count++) {
        struct cq_desk_hello hello = {.password.version = CQ_PROTOCOL_VERSION + (input.left % 16 == 0)};
        take(&input, &hello.rank,
             offsetof(struct cq_desk_hello, settings) - offsetof(struct cq_desk_hello, rank));
        take(&input, &hello.settings.value[CQ_SET_LINKS], 1);
        take(&input, hello.message, 1);
        memset(hello.message, hello.message[0], sizeof hello.message);
        make_pair(SOCK_STREAM, NULL, 0, pairs[count]);
        admit(&desk, pairs[count][0], &hello);
        MUST(round->waiting >= 0 && round->waiting <= round->size);
        if (round->size)
            tend(round);
    }
    for (int rank = 0; round->waiting && rank < round->size; rank++)
        cq_close(&round->visitor[rank].connection);
    while (count > 0)
        cq_close(&pairs[--count][1]);
    free(round->visitor);
    free(round->cards);
    *round = (struct round){0};
}
