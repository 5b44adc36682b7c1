#include "link/inquest.c"   /* NOLINT(bugprone-suspicious-include) */
#include "link/bulletins.c" /* NOLINT(bugprone-suspicious-include) */

#include "fuzz.h"

/* Ports' answers at a deadline. Only real ranks are blamed. */
void fuzz_inquest(struct input input) {
    enum { SIZE = 5 };
    static struct cq_laggards late;
    struct cq_diary_page pages[SIZE] = {{0}, {1}, {2}, {3}, {4}};
    struct inquest inquest = {
        {.size = SIZE, .bytes = sizeof(struct cq_testimony)}, &late, 2, pages, (bool[SIZE]){0}};
    late = (struct cq_laggards){input.left % 2, 1, {{1}}};
    MUST(cq_bulletins_open(&inquest.ports) == CLIQ_OK);
    for (int rank = 0; input.left && rank < SIZE; rank++) {
        unsigned char answer[1 + sizeof(struct cq_testimony)] = {0};
        int pair[2];
        take(&input, answer, 1 + sizeof(struct cq_diary_page[2]));
        make_pair(SOCK_STREAM, answer, sizeof answer - (answer[0] >> 7), pair);
        hear_answer(&inquest.ports, &(struct cq_inquiry){pair[0], rank}, hear, &inquest);
        close_pair(pair);
    }
    conclude(&inquest, &late);
    MUST(late.count >= 1 && late.count <= SIZE);
    for (int i = 0; i < late.count; i++) {
        MUST(late.page[i].rank >= 0 && late.page[i].rank < SIZE);
        MUST(cq_diary_phrase(&late.page[i]).text[0] || late.page[i].source == CQ_FROM_NOWHERE);
    }
    cq_bulletins_close(&inquest.ports);
}
