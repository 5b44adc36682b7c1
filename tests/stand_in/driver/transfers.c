/* Copies and fills. Addresses are checked when they are queued, and again when they run. */
#include <string.h>
#include <sys/mman.h>

#include "capture.h"
#include "contexts.h"
#include "ranges.h"
#include "streams.h"

/* Other streams get a turn after each piece. */
#define PIECE MIB
/* Up to this much pageable memory is copied to the device without waiting. */
#define MOST_STAGED (64 * KIB)

struct transfer {
    char *to;
    const char *from; /* NULL for a fill, and for a copy from `staged` */
    size_t bytes;
    bool is_to_pageable, is_from_pageable, is_fill;
    uint32_t pattern;
    char staged[];
};

static bool is_pageable(const void *address) {
    return !is_in_arena(address) && !find_range(address);
}

static bool is_on_host(const void *address) {
    const struct range *range = find_range(address);
    return range ? range->kind == HOST_ALLOCATED || range->kind == REGISTERED : !is_in_arena(address);
}

static void check_addresses(CUcontext context, const struct transfer *transfer) {
    if (!transfer->is_to_pageable)
        require_reach(context, transfer->to, transfer->bytes, true);
    if (!transfer->is_fill && !transfer->is_from_pageable)
        require_reach(context, transfer->from, transfer->bytes, true);
}

/* Zeroed device memory takes up no pages, so large windows are cheap. */
static void fill(char *to, uint32_t pattern, size_t bytes) {
    if (pattern == 0 && is_in_arena(to) && bytes % PAGE == 0 && madvise(to, bytes, MADV_REMOVE) == 0)
        return;
    if (pattern == (pattern & 0xff) * 0x01010101U) {
        memset(to, (int)(pattern & 0xff), bytes);
        return;
    }
    for (size_t at = 0; at < bytes; at += sizeof pattern)
        memcpy(to + at, &pattern, sizeof pattern);
}

static enum progress transfer_piece(struct task *task) {
    struct transfer *transfer = task->details;
    const size_t bytes = least(transfer->bytes, PIECE);
    check_addresses(task->context, transfer);
    pthread_mutex_unlock(&driver_lock);
    if (transfer->is_fill)
        fill(transfer->to, transfer->pattern, bytes);
    else
        memmove(transfer->to, transfer->from ? transfer->from : transfer->staged, bytes);
    pthread_mutex_lock(&driver_lock);
    transfer->to += bytes;
    if (transfer->from)
        transfer->from += bytes;
    transfer->bytes -= bytes;
    return transfer->bytes ? ADVANCED : FINISHED;
}

static CUresult submit_transfer(CUstream stream, const struct transfer *transfer, size_t staged_bytes) {
    if (transfer->bytes == 0)
        return CUDA_SUCCESS;
    check_addresses(stream->context, transfer);
    struct transfer *details = zeroed(sizeof *details + staged_bytes);
    *details = *transfer;
    if (staged_bytes) {
        memcpy(details->staged, transfer->from, staged_bytes);
        details->from = NULL;
    }
    return submit(stream, (struct task){transfer_piece, .details = details, sizeof *details + staged_bytes,
                                        .is_direct_copy = !transfer->is_fill && !transfer->is_to_pageable &&
                                                          !transfer->is_from_pageable});
}

CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream handle) {
    ENTER(IN_CONTEXT);
    CUstream stream = find_stream(handle);
    const struct transfer copy = {(char *)to, (char *)from, bytes, is_pageable((void *)to),
                                  is_pageable((void *)from)};
    REQUIRE(!bytes || (to && from), "an address is NULL");
    REQUIRE(to == from || (to - from >= bytes && from - to >= bytes), "source and destination overlap");
    const bool stays_on_host = is_on_host(copy.to) && is_on_host(copy.from);
    if (stream->capture || !(copy.is_to_pageable || copy.is_from_pageable || stays_on_host))
        return submit_transfer(stream, &copy, 0);
    if (!copy.is_to_pageable && !stays_on_host && bytes <= MOST_STAGED)
        return submit_transfer(stream, &copy, bytes);
    TRY(submit_transfer(stream, &copy, 0));
    obstruct(stream->context, true);
    drain_stream(stream);
    clear_obstruction(stream->context);
    return CUDA_SUCCESS;
}

CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char value, size_t bytes, CUstream stream) {
    ENTER(IN_CONTEXT);
    return submit_transfer(find_stream(stream),
                           &(struct transfer){(char *)to, NULL, bytes, .is_fill = true, value * 0x01010101U},
                           0);
}

CUresult cuMemsetD32Async(CUdeviceptr to, unsigned value, size_t words, CUstream stream) {
    ENTER(IN_CONTEXT);
    REQUIRE(to % sizeof value == 0, "%p is misaligned", (void *)to);
    return submit_transfer(find_stream(stream),
                           &(struct transfer){(char *)to, NULL, words * sizeof value, .is_fill = true, value},
                           0);
}
