/* The reader's side of the exchange. Only the helper runs it. */
#include <stdio.h>

#include "boot/fault.h"
#include "device/reaper.h"
#include "memory/exchange.h"

static struct cq_import *import_of(const struct cq_exchange *exchange, int owner, uint32_t tag) {
    return &exchange->import[(size_t)owner * CQ_SEGMENTS + tag % CQ_SEGMENTS];
}

static cliq_status open_segment(const struct cq_gpu *gpu, const struct cq_letter_of_segment *letter, int fd,
                                void **address) {
    if (letter->sharing == CQ_BY_IPC_HANDLE)
        return gpu->driver->open_ipc(&letter->handle, address);
    if (letter->sharing != CQ_BY_FD) {
        *address = letter->address;
        return CLIQ_OK;
    }
    uint64_t allocation;
    CQ_TRY(gpu->driver->import_fd(fd, &allocation));
    const cliq_status status = cq_map_allocation(gpu, allocation, letter->bytes, address);
    gpu->driver->release(allocation);
    return status;
}

/* A failure is no fault until a kernel needs the segment: its owner may have freed it unused. */
static void map_segment(struct cq_exchange *exchange, int owner, const struct cq_letter_of_segment *letter,
                        int fd) {
    void *address = NULL;
    cliq_status status = open_segment(exchange->gpu, letter, fd, &address);
    uint64_t mapping = cq_mapping(letter->tag, (uintptr_t)address);
    *import_of(exchange, owner, letter->tag) = (struct cq_import){
        status == CLIQ_OK ? address : NULL, letter->bytes, (enum cq_sharing)letter->sharing, letter->tag};
    if (status == CLIQ_OK && cq_mapped_at(mapping, letter->tag) != (uintptr_t)address)
        status = CQ_FAIL(CLIQ_ERR_LIMIT, "the address %p is out of range", address);
    if (status != CLIQ_OK) {
        struct cq_exchange_member *own = &exchange->member[exchange->group->rank];
        if (!cq_fault(exchange->group)) /* the latest is the likeliest to be needed */
            snprintf(own->failure, sizeof own->failure, "%s", cq_error());
        mapping = cq_mapping(letter->tag, CQ_NOWHERE);
    }
    exchange->owners |= cq_rank_bit(owner);
    *cq_table_entry(exchange, exchange->group->rank, owner, letter->tag) = mapping;
}

static void answer_recall(const struct cq_exchange *exchange, int owner, uint32_t tag) {
    *cq_table_entry(exchange, exchange->group->rank, owner, tag) = cq_dropped(tag);
}

static void drop_segment(struct cq_exchange *exchange, int owner, struct cq_import *import) {
    const struct cq_gpu *gpu = exchange->gpu;
    if (import->address && import->sharing == CQ_BY_FD)
        cq_unmap_allocation(gpu, import->address, import->bytes);
    if (import->address && import->sharing == CQ_BY_IPC_HANDLE)
        import->closing = cq_reaper_post(gpu->reaper, gpu->driver->close_ipc, import->address, 0);
    import->address = NULL;
    if (import->closing)
        exchange->imports_closing++;
    else
        answer_recall(exchange, owner, import->tag);
}

static void drop_all(struct cq_exchange *exchange, int owner) {
    for (uint32_t slot = 0; slot < CQ_SEGMENTS; slot++) {
        if (import_of(exchange, owner, slot)->address)
            drop_segment(exchange, owner, import_of(exchange, owner, slot));
    }
    exchange->owners &= ~cq_rank_bit(owner);
}

static void read_letters(struct cq_exchange *exchange, int owner) {
    for (;;) {
        struct cq_letter_of_segment letter = {0};
        int fd;
        const cliq_status status =
            cq_mailbox_take(exchange->mailbox, exchange->channel, owner, &letter, sizeof letter, &fd);
        if (status > CLIQ_PENDING)
            cq_raise(exchange->group, status, exchange->group->rank, 0,
                     "rank %d could not receive a buffer of rank %d: %s", exchange->group->rank, owner,
                     cq_error());
        if (status != CLIQ_OK)
            return;
        if (letter.is_recall)
            drop_segment(exchange, owner, import_of(exchange, owner, letter.tag));
        else
            map_segment(exchange, owner, &letter, fd);
        cq_close(&fd);
    }
}

static void finish_closing(struct cq_exchange *exchange, int owner) {
    for (uint32_t slot = 0; exchange->imports_closing && slot < CQ_SEGMENTS; slot++) {
        struct cq_import *import = import_of(exchange, owner, slot);
        if (import->closing && cq_reaper_has_done(exchange->gpu->reaper, import->closing)) {
            import->closing = 0;
            exchange->imports_closing--;
            answer_recall(exchange, owner, import->tag);
        }
    }
}

bool cq_imports_tend(struct cq_exchange *exchange) {
    for (int owner = 0; owner < exchange->group->size; owner++) {
        read_letters(exchange, owner);
        if (exchange->owners & cq_rank_bit(owner) && exchange->member[owner].has_withdrawn)
            drop_all(exchange, owner);
        finish_closing(exchange, owner);
    }
    return exchange->imports_closing > 0;
}

void cq_imports_destroy(struct cq_exchange *exchange) {
    while (exchange->owners)
        drop_all(exchange, cq_lowest_rank(exchange->owners));
}
