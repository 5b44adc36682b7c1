#include "boot/star.c" /* NOLINT(bugprone-suspicious-include) */

#include <sys/socket.h>

#include "fuzz.h"

static void offer_report(struct input *input, int pair[2]) {
    struct report report = {0};
    uint8_t shortfall;
    take(input, &shortfall, 1);
    take(input, &report.version, offsetof(struct report, message) - offsetof(struct report, version) + 1);
    memset(report.message, report.message[0], sizeof report.message);
    take(input, &report.rank, offsetof(struct report, settings) - offsetof(struct report, rank));
    take(input, &report.settings.value[CQ_SET_LINKS], 1);
    make_pair(SOCK_SEQPACKET, &report, sizeof report - 2 * (size_t)shortfall, pair);
}

/* Reports to the hub, and then one to another rank. */
void fuzz_star(struct input input) {
    const struct cq_seat seat = {.size = 4};
    struct cq_star star = {&seat, CQ_NEVER, true};
    int pair[2];
    for (int rank = 0; rank < CQ_MAX_RANKS; rank++)
        star.link[rank] = CQ_NO_FD;
    struct round round = {&star, make_report(&star, CLIQ_OK), cq_rank_bit(0), 1, &(int){CQ_NO_FD}, CQ_NO_FD};
    for (int callers = 0; input.left > 40 && callers < 6; callers++) {
        offer_report(&input, pair);
        MUST(!hear_caller(&round, pair[0]) && round.heard <= cq_all_ranks(seat.size));
        tell_of_failure(&round);
        cq_close(&pair[1]);
    }
    offer_report(&input, pair);
    star.link[0] = pair[0];
    MUST(follow_round(&star, &round.verdict, NULL) <= CLIQ_ERR_TRUNCATED);
    cq_star_close(&star);
    cq_close(&pair[1]);
}
