#include "boot/mailbox.c" /* NOLINT(bugprone-suspicious-include) */

#include "fuzz.h"

/* Letters, of which only one from rank 1 on the user's channel may be handed over, and only whole. */
void fuzz_mailbox(struct input input) {
    static struct cq_board *board;
    MUST(board || (board = aligned_alloc(CQ_APART, cq_board_bytes(2))));
    memset(board, 0, cq_board_bytes(2));
    struct cq_group group = {board, .size = 2};
    struct cq_mailbox mailbox;
    struct envelope wanted = {.from = 1, CQ_USER_CHANNEL};
    size_t first_length = SIZE_MAX;
    MUST(cq_mailbox_open(&mailbox, &group) == CLIQ_OK);
    for (int letters = 0; input.left && letters < 4; letters++) {
        unsigned char length, bytes[256];
        int connection;
        take(&input, &length, 1);
        take(&input, bytes, length);
        MUST(cq_socket_connect(&board->member[0].place.mailbox, &connection) == CLIQ_OK);
        MUST(!length || cq_socket_send(connection, &(struct iovec){bytes, length}, 1, CQ_NO_FD) == CLIQ_OK);
        cq_close(&connection);
        if (first_length == SIZE_MAX && length >= sizeof wanted && memcmp(bytes, &wanted, sizeof wanted) == 0)
            first_length = length - sizeof wanted;
    }
    board->member[0].letters_sent[CQ_USER_CHANNEL][1] = 1;
    char header[16];
    int fd;
    const cliq_status status = cq_mailbox_take(&mailbox, CQ_USER_CHANNEL, 1, header, sizeof header, &fd);
    MUST(status == (first_length == SIZE_MAX       ? CLIQ_ERR_SYSTEM
                    : first_length > sizeof header ? CLIQ_ERR_TRUNCATED
                                                   : CLIQ_OK));
    cq_mailbox_close(&mailbox);
}
