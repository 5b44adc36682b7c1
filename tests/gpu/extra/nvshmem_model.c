/* The part of NVSHMEM that cliq uses, for the stand-in driver. Its heap is a cliq window. Like the real
 * library, it waits for ever when a peer has gone. */
#include <signal.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "cliq.h"

#pragma GCC diagnostic ignored "-Wmissing-prototypes"

enum { SLOTS = 4, SLOT_BYTES = 2 << 20, BY_ID = 1 << 3 };

/* nvshmemx_init_attr_t, flattened. */
struct attributes {
    int64_t version;
    void *mpi_comm;
    int64_t arguments_version, id_arguments_version;
    const cliq_id *id;
    int pe, pe_count;
};

static cliq_comm *world;
static cliq_win *heap;
static bool is_taken[SLOTS];
static int signal_in_align;

static void meet(void) {
    while (cliq_barrier(world, CLIQ_NOW) != CLIQ_OK)
        pause();
}

static size_t offset_of(const void *address) {
    return (size_t)((const char *)address - (char *)cliq_win_ptr(heap, cliq_rank(world)));
}

void model_raise_in_align(int number) {
    signal_in_align = number;
}

int nvshmemx_init_status(void) {
    return heap ? 2 : 0;
}

static bool keeps_to_loopback(void) {
    const char *interface = getenv("NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME");
    return interface && strcmp(interface, "lo") == 0;
}

int nvshmemx_get_uniqueid(cliq_id *id) {
    return !keeps_to_loopback() || cliq_id_create(NULL, id) != CLIQ_OK;
}

int nvshmemx_set_attr_uniqueid_args(int pe, int pe_count, const cliq_id *id, struct attributes *attributes) {
    attributes->id = id;
    attributes->pe = pe;
    attributes->pe_count = pe_count;
    return 0;
}

int nvshmemx_hostlib_init_attr(unsigned flags, const struct attributes *given) {
    return flags != BY_ID || !keeps_to_loopback() || (int)given->version != (1 << 16 | 144) ||
           (int)given->arguments_version != (1 << 16 | 128) ||
           (int)given->id_arguments_version != (1 << 16 | 24) ||
           cliq_comm_create(given->id, given->pe, given->pe_count, NULL, &world) != CLIQ_OK ||
           cliq_win_create(world, (size_t)SLOTS * SLOT_BYTES, CLIQ_DEVICE, NULL, &heap) != CLIQ_OK;
}

void nvshmemx_hostlib_finalize(void) {
    meet();
    cliq_win_free(heap);
    cliq_comm_free(world);
    heap = NULL;
}

int nvshmem_my_pe(void) {
    return cliq_rank(world);
}

int nvshmem_n_pes(void) {
    return cliq_size(world);
}

void *nvshmem_align(size_t alignment, size_t bytes) {
    if (signal_in_align)
        raise(signal_in_align);
    meet();
    for (size_t slot = 0; slot < SLOTS && bytes <= SLOT_BYTES && alignment <= SLOT_BYTES; slot++) {
        if (!is_taken[slot]) {
            is_taken[slot] = true;
            return (char *)cliq_win_ptr(heap, cliq_rank(world)) + slot * SLOT_BYTES;
        }
    }
    return NULL;
}

void nvshmem_free(void *address) {
    meet();
    if (!is_taken[offset_of(address) / SLOT_BYTES])
        abort();
    is_taken[offset_of(address) / SLOT_BYTES] = false;
}

void *nvshmem_ptr(const void *address, int pe) {
    return cliq_win_ptr(heap, pe) ? (char *)cliq_win_ptr(heap, pe) + offset_of(address) : NULL;
}

void *nvshmemx_mc_ptr(int team, const void *address) {
    return team == 0 && cliq_win_multicast(heap) ? (char *)cliq_win_multicast(heap) + offset_of(address)
                                                 : NULL;
}
