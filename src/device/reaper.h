/* A thread for the releases that wait for all of a context's work, and hold up its launches meanwhile.
 *
 * If that work included a call that waits for a peer, and the peer were waiting for a launch from this
 * process, none could go on. So a release begins only when no such call is unfinished, and none is queued
 * until it has ended. */
#pragma once

#include "device/gpu.h"

/* One of those who queue calls that wait for peers. */
struct cq_queuer {
    bool (*is_idle)(void *context); /* called in the GPU's context */
    void *context;
    struct cq_queuer *next;
};

cliq_status cq_reaper_create(const struct cq_gpu *gpu, struct cq_reaper **reaper);
/* Makes the releases that are left. NULL is accepted. */
void cq_reaper_destroy(struct cq_reaper *reaper);

void cq_reaper_add_queuer(struct cq_reaper *reaper, struct cq_queuer *queuer);
void cq_reaper_remove_queuer(struct cq_reaper *reaper, const struct cq_queuer *queuer);
/* Brackets the queueing of a call. */
void cq_reaper_hold(struct cq_reaper *reaper);
void cq_reaper_let_go(struct cq_reaper *reaper);

/* Has `release(address)` called, and then `host_bytes` unmapped there. Returns a number that grows with each
 * release, or 0 if memory or threads ran out. */
uint64_t cq_reaper_post(struct cq_reaper *reaper, void (*release)(void *), void *address, size_t host_bytes);
/* The same for a GPU's reaper; if that cannot take it, at once. */
void cq_release_later(const struct cq_gpu *gpu, void (*release)(void *), void *address);
bool cq_reaper_has_done(const struct cq_reaper *reaper, uint64_t number);
