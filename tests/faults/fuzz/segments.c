#define cq_mailbox_take take_letter
#define cq_reaper_post post_release
#include "memory/exchange_imports.c" /* NOLINT(bugprone-suspicious-include) */

#include "fuzz.h"

static struct input letters;

cliq_status take_letter(struct cq_mailbox *mailbox, enum cq_letter_channel channel, int from, void *header,
                        size_t bytes, int *fd) {
    (void)mailbox, (void)channel;
    *fd = CQ_NO_FD;
    if (from != 1 || !letters.left)
        return CLIQ_PENDING;
    take(&letters, header, bytes);
    return CLIQ_OK;
}

uint64_t post_release(struct cq_reaper *reaper, void (*release)(void *), void *address, size_t host_bytes) {
    (void)reaper, (void)release, (void)host_bytes;
    MUST(address);
    return 0;
}

static cliq_status open_handle(const struct cq_ipc_handle *handle, void **address) {
    memcpy((void *)address, handle->bytes, sizeof *address);
    return CLIQ_OK;
}

static cliq_status refuse_descriptor(int fd, uint64_t *allocation) {
    *allocation = 0;
    return CQ_FAIL(CLIQ_ERR_DEVICE, "%d is no descriptor", fd);
}

/* Rank 1's offers and recalls of device memory. They touch no entry but rank 0's for that rank. */
void fuzz_segments(struct input input) {
    enum { SIZE = 2 };
    static const struct cq_driver driver = {.import_fd = refuse_descriptor, .open_ipc = open_handle};
    static struct cq_board board;
    static struct cq_group group = {.board = &board, .size = SIZE};
    static struct cq_exchange_member members[SIZE];
    static _Atomic uint64_t table[SIZE * SIZE * CQ_SEGMENTS];
    static struct cq_import imports[SIZE * CQ_SEGMENTS];
    struct cq_exchange exchange = {&group, .gpu = &(struct cq_gpu){&driver}, .member = members,
                                   .table = table, .import = imports};
    letters = input;
    MUST(!cq_imports_tend(&exchange));
    cq_imports_destroy(&exchange);
    for (size_t i = 0; i < CQ_COUNT_OF(table); i++)
        MUST(i / CQ_SEGMENTS == 1 || !table[i]);
    for (size_t i = 0; i < CQ_COUNT_OF(imports); i++)
        MUST(!imports[i].address);
}
