#include "api/shrink.c" /* NOLINT(bugprone-suspicious-include) */

#include "fuzz.h"

/* What other ranks post during a shrink. A view only ever grows. */
void fuzz_bulletins(struct input input) {
    enum { SIZE = 70, WORDS = 2, BYTES = sizeof(struct bulletin) + sizeof(uint64_t[2][WORDS]) };
    static struct cq_board board;
    static cliq_comm comm = {1, SIZE, {&board}};
    struct bulletin *own = calloc(1, BYTES);
    struct bulletin *theirs = malloc(BYTES);
    MUST(own && theirs);
    own->call = 1;
    struct shrink shrink = {&comm,
                            .words = WORDS,
                            own,
                            own->sets,
                            (uint64_t[WORDS]){0},
                            (uint64_t[WORDS]){4},
                            (uint8_t[SIZE]){0},
                            .candidate = &comm,
                            CLIQ_PENDING};
    while (input.left) {
        uint8_t source[2];
        const uint64_t before = shrink.view[0];
        take(&input, source, sizeof source);
        take(&input, theirs, offsetof(struct bulletin, message) + 1);
        memset(theirs->message, theirs->message[0], sizeof theirs->message);
        take(&input, theirs->sets, BYTES - sizeof *theirs);
        read_bulletin(&shrink, source[0] % SIZE, (enum cq_standing)(source[1] % 3), theirs);
        MUST(!(before & ~shrink.view[0]) && shrink.outcome <= CLIQ_ERR_TRUNCATED);
    }
    MUST(members_phrase(&shrink, SHARES_VIEW).text[0]);
    free(own);
    free(theirs);
}
