#include "boot/desk_visit.c" /* NOLINT(bugprone-suspicious-include) */

#include <sys/socket.h>

#include "coll/hosts.h"
#include "fuzz.h"

/* The desk's reply, and the layout of hosts that follows from its cards. */
void fuzz_visit(struct input input) {
    enum { SIZE = 5 };
    struct {
        struct cq_desk_reply reply;
        char cards[sizeof(struct cq_card[SIZE])];
    } sent;
    struct cq_card cards[SIZE];
    struct cq_hosts hosts;
    uint8_t shortfall;
    int pair[2];
    take(&input, &shortfall, 1);
    take(&input, &sent.reply, offsetof(struct cq_desk_reply, message) + 1);
    memset(sent.reply.message, sent.reply.message[0], sizeof sent.reply.message);
    take(&input, sent.cards, sizeof sent.cards);
    make_pair(SOCK_STREAM, &sent, sizeof sent - shortfall, pair);
    const cliq_status status = talk(pair[0], &(struct cq_desk_hello){.size = SIZE}, cards, 0);
    MUST(status <= CLIQ_ERR_TRUNCATED && (status != CLIQ_OK || !shortfall));
    if (status == CLIQ_OK) {
        MUST(cq_hosts_lay_out(&hosts, cards, 1, SIZE, true) == CLIQ_OK && hosts.map.hosts <= SIZE &&
             hosts.map.neighbours[hosts.map.local_rank[1]] == 1);
        MUST(cq_endpoint_phrase(cards[0].endpoint).text[0]);
        cq_hosts_destroy(&hosts);
    }
    close_pair(pair);
}
