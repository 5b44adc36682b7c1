/* A one-way channel between two ranks in shared memory: a ring of cells, each of which holds a few bytes
 * itself or announces the next stretch of a second ring, for data.
 *
 * Invariant: the writer stamps a cell with its number (release) after the cell and its data; the reader
 * publishes how far it has read (release) after it has copied both. Every lap rewrites every stamp, and no
 * data ever lies where a stamp does, so a stale cell cannot pass for a fresh one, even when the numbers wrap.
 */
#pragma once

#include <stdalign.h>
#include <stdatomic.h>

#include "base/common.h"
#include "base/handover.h"

#define CQ_CELL_BYTES 40

struct cq_label {
    uint32_t kind : 8, length : 24; /* of the data that comes with this cell */
    int32_t tag;
    uint32_t id;
};

struct cq_cell {
    alignas(CQ_LINE) _Atomic uint32_t stamp;
    struct cq_label label;
    uint64_t bytes; /* of the whole message */
    unsigned char data[CQ_CELL_BYTES];
};
_Static_assert(sizeof(struct cq_cell) == CQ_LINE, "a cell is one cache line");

/* The reader's line. */
struct cq_ring_progress {
    alignas(CQ_APART) _Atomic uint64_t cells;
    _Atomic uint64_t data;
    _Atomic uint64_t credit; /* see messages.h */
};

/* One end of a ring. Sizes are powers of two. */
struct cq_ring {
    struct cq_ring_progress *read;
    struct cq_cell *cells;
    char *data;
    size_t cell_count, data_bytes;
    _Atomic uint64_t cells_done; /* by this end; atomic so that a thread can look for news without the lock */
    uint64_t data_done;
    uint64_t cells_read, data_read; /* the writer's last look at `read` */
    struct cq_handover handover;
    cq_stream_fn *stream;
};

CQ_INLINE uint64_t cq_ring_position(const struct cq_ring *ring) {
    return atomic_load_explicit(&ring->cells_done, memory_order_relaxed);
}

CQ_INLINE size_t cq_ring_data_offset(const struct cq_ring *ring) {
    return ring->data_done & (ring->data_bytes - 1);
}

CQ_INLINE void cq_ring_advance(struct cq_ring *ring, size_t length) {
    atomic_store_explicit(&ring->cells_done, cq_ring_position(ring) + 1, memory_order_relaxed);
    if (length > CQ_CELL_BYTES)
        ring->data_done += cq_round_up(length, CQ_LINE);
}

CQ_INLINE bool cq_ring_has_room(const struct cq_ring *ring, size_t length) {
    return cq_ring_position(ring) - ring->cells_read < ring->cell_count &&
           (length <= CQ_CELL_BYTES || ring->data_done + length - ring->data_read <= ring->data_bytes);
}

/* Writes one cell with up to `*most` bytes, fewer where the ring wraps. False if there is no room yet. */
CQ_INLINE bool cq_ring_write(struct cq_ring *ring, struct cq_label label, uint64_t bytes, const char *data,
                             size_t *most) {
    const size_t length = *most = cq_min(*most, ring->data_bytes - cq_ring_data_offset(ring));
    if (CQ_UNLIKELY(!cq_ring_has_room(ring, length))) {
        ring->cells_read = atomic_load_explicit(&ring->read->cells, memory_order_acquire);
        ring->data_read = atomic_load_explicit(&ring->read->data, memory_order_acquire);
        if (!cq_ring_has_room(ring, length))
            return false;
    }
    const uint64_t position = cq_ring_position(ring);
    struct cq_cell *cell = &ring->cells[position & (ring->cell_count - 1)];
    if (length > CQ_CELL_BYTES)
        cq_hand_over(&ring->handover, ring->stream, ring->data + cq_ring_data_offset(ring), data, length);
    else if (length)
        cq_copy(cell->data, data, length);
    label.length = length & 0xffffff;
    cell->label = label;
    cell->bytes = bytes;
    atomic_store_explicit(&cell->stamp, (uint32_t)position + 1, memory_order_release);
    cq_ring_advance(ring, length);
    return true;
}

/* The next cell, or NULL. */
CQ_INLINE const struct cq_cell *cq_ring_peek(const struct cq_ring *ring) {
    const uint64_t position = cq_ring_position(ring);
    const struct cq_cell *cell = &ring->cells[position & (ring->cell_count - 1)];
    return atomic_load_explicit(&cell->stamp, memory_order_acquire) == (uint32_t)position + 1 ? cell : NULL;
}

CQ_INLINE const char *cq_ring_data(const struct cq_ring *ring, const struct cq_cell *cell) {
    return cell->label.length > CQ_CELL_BYTES ? ring->data + cq_ring_data_offset(ring)
                                              : (const char *)cell->data;
}

/* Gives the cell and its data back to the writer. */
CQ_INLINE void cq_ring_release(struct cq_ring *ring, const struct cq_cell *cell) {
    cq_ring_advance(ring, cell->label.length);
    atomic_store_explicit(&ring->read->data, ring->data_done, memory_order_release);
    atomic_store_explicit(&ring->read->cells, cq_ring_position(ring), memory_order_release);
}
