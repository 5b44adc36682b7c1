#include "boot/launchers/pmi.c" /* NOLINT(bugprone-suspicious-include) */

#include "fuzz.h"

/* The launcher's answers. */
void fuzz_pmi(struct input input) {
    int pair[2];
    make_pair(SOCK_STREAM, input.bytes, input.left, pair);
    struct cq_seat seat = {.rank = 1, .size = 2};
    MUST(share_id(&(struct talk){pair[0]}, &seat) != CLIQ_OK || seat.venue.addresses <= CQ_VENUE_ADDRESSES);
    close_pair(pair);
}
