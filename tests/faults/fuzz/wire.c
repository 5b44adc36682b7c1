#include <sys/epoll.h>
#include <sys/socket.h>

#include "fuzz.h"
#include "link/wire_parts.h"

enum { RANKS = 4, TRANSFERS = 4 };

/* A peer's frames, while receives, a long send and a window wait for it. Every transfer ends. The first
 * byte may put the answer to a call and the greeting before them, or the fault that a line with rails gets.
 */
void fuzz_wire(struct input input) {
    static struct cq_board *board;
    MUST(board || (board = aligned_alloc(CQ_APART, cq_board_bytes(1))));
    memset(board, 0, cq_board_bytes(1));
    struct cq_group group = {board, .size = 1, .seat.timeout = CQ_NEVER};
    struct cq_wire *wire = calloc(1, sizeof *wire);
    struct cq_peer *peer = malloc(sizeof *peer);
    int pair[2];
    MUST(wire && peer);
    uint8_t start;
    take(&input, &start, 1);
    make_pair(SOCK_STREAM, input.bytes, input.left, pair);
    *peer = (struct cq_peer){
        .rank = 1, .state = start % 4 == 1 ? CQ_ASKING : CQ_OPEN, .fd = pair[0], .watched_events = EPOLLIN};
    wire->group = &group;
    wire->size = RANKS;
    wire->adapters = &(const struct cq_adapters){0};
    wire->credit = 256;
    wire->eager_most = 64;
    wire->first_crashed = wire->bell = -1;
    wire->peer = (struct cq_peer **)calloc(RANKS, sizeof *wire->peer);
    wire->presence = calloc(RANKS, 1);
    wire->heard = calloc(RANKS, sizeof *wire->heard);
    wire->epoll = epoll_create1(0);
    MUST(wire->peer && wire->presence && wire->heard &&
         epoll_ctl(wire->epoll, EPOLL_CTL_ADD, pair[0], &(struct epoll_event){EPOLLIN, {peer}}) == 0);
    wire->peers = wire->peer[1] = peer;

    struct cq_exposure window = {.id = 1, .parts = {&group, .part = {{malloc(24), 24, CQ_BY_POINTER}}}};
    cq_wire_expose(wire, &window);

    struct cq_transfer transfers[TRANSFERS];
    for (int i = 0; i < TRANSFERS; i++) {
        const size_t bytes = i == 0 ? 100 : 8 * (size_t)i;
        transfers[i] =
            (struct cq_transfer){.data = calloc(1, bytes), bytes, 1, i / 2, .status = CLIQ_PENDING};
        i == 0 ? cq_wire_start_send(wire, &transfers[i], false)
               : cq_wire_start_receive(wire, &transfers[i], i == 3, NULL);
    }
    while (start % 16 == 2 && cq_wire_hear_on_socket(wire, peer)) {
    }
    while (peer->state == CQ_OPEN || peer->state == CQ_ASKING || peer->state == CQ_GREETING)
        cq_wire_serve(wire);
    cq_wire_fail_all(wire, CLIQ_ERR_CANCELLED);
    for (int i = 0; i < TRANSFERS; i++) {
        MUST(transfers[i].status != CLIQ_PENDING);
        free(transfers[i].data);
    }
    cq_wire_withdraw(wire, &window);
    free(window.parts.part[0].address);
    cq_wire_destroy(wire);
    cq_close(&pair[1]);
}
