/* Regions in NVSHMEM's symmetric heap.
 *
 * Freeing there is collective, but freeing a window waits for nobody. So a freed block is only marked, and
 * goes back to the heap when a later window is made, if by then all ranks have marked it. */
#include <stdlib.h>

#include "base/machine.h"
#include "boot/meet.h"
#include "device/nvshmem.h"
#include "memory/errand.h"
#include "memory/sources.h"

struct block {
    struct block *next;
    uint64_t number;    /* the same on all ranks */
    uint64_t buffer_id; /* changes if the program finalises NVSHMEM, and the heap with it */
    void *address;
    bool is_marked;
};

#define NO_BLOCK UINT64_MAX

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct block *blocks;  /* under the lock; by rising number */
static atomic_bool is_in_use; /* guards the rest; stays set once a thread is stranded in NVSHMEM */
static uint64_t latest_number;

/* What one window asks of NVSHMEM: the arguments and results of its errands. */
struct order {
    struct cq_nvshmem nvshmem;
    struct cq_nvshmem_id id;
    int rank, size;
    size_t bytes;
    void *address;
    bool has_started, is_stranded;
};

static void start_errand(void *data) {
    struct order *order = data;
    order->has_started = cq_nvshmem_start(&order->nvshmem, &order->id, order->rank, order->size);
}

static void allocate_errand(void *data) {
    struct order *order = data;
    order->address = order->nvshmem.allocate(cq_page_bytes(), order->bytes);
}

static void free_errand(void *data) {
    const struct order *order = data;
    order->nvshmem.free(order->address);
}

static cliq_status run(const struct cq_reach *reach, struct order *order, const char *what,
                       void (*errand)(void *)) {
    return cq_errand_run(reach, what, errand, order, sizeof *order, &order->is_stranded);
}

/* ---- Starting ---- */

static cliq_status start(const struct cq_reach *reach, struct order *order) {
    struct cq_nvshmem_id ids[CQ_MAX_RANKS];
    const cliq_status own = order->rank == 0 ? cq_nvshmem_make_id(&order->nvshmem, &order->id) : CLIQ_OK;
    CQ_TRY(cq_reach_gather(reach, own, &order->id, sizeof order->id, ids));
    order->id = ids[0];
    CQ_TRY(run(reach, order, "nvshmemx_hostlib_init_attr", start_errand));
    /* Finalising is collective, so NVSHMEM runs until the process ends. Its thread polls the context's
     * memory, which must therefore outlast the CUDA runtime's exit handler. */
    cq_gpu_retain(reach->gpu);
    reach->gpu->driver->retain_primary_context(reach->gpu->facts.ordinal, &(void *){NULL});
    return cq_agree(cq_reach_group(reach),
                    order->has_started
                        ? CLIQ_OK
                        : CQ_FAIL(CLIQ_ERR_DEVICE, "NVSHMEM did not start; set NVSHMEM_DEBUG=INFO"));
}

static cliq_status start_if_needed(const struct cq_reach *reach, struct order *order) {
    int states[CQ_MAX_RANKS];
    const int state = order->nvshmem.state();
    CQ_TRY(cq_gather_small(cq_reach_group(reach), &state, sizeof state, states));
    for (int rank = 0; rank < order->size; rank++) {
        /* Its next call would finish starting, and end the process if that failed. */
        if (states[rank] == CQ_NVSHMEM_BOOTSTRAPPED)
            return CQ_FAIL(CLIQ_ERR_ARGUMENT,
                           "NVSHMEM is only half started on rank %d; select the GPU and call "
                           "nvshmem_barrier_all first",
                           rank);
        if ((states[rank] == CQ_NVSHMEM_NOT_STARTED) != (states[0] == CQ_NVSHMEM_NOT_STARTED))
            return CQ_FAIL(CLIQ_ERR_ARGUMENT,
                           "NVSHMEM runs on only one of rank 0 and rank %d; start it on all ranks or on none",
                           rank);
    }
    return state == CQ_NVSHMEM_NOT_STARTED ? start(reach, order) : CLIQ_OK;
}

static cliq_status find_pes(const struct cq_reach *reach, const struct order *order, int *pes) {
    const int pe = order->nvshmem.own_pe();
    const int count = order->nvshmem.pe_count();
    const cliq_status own =
        count == order->size
            ? CLIQ_OK
            : CQ_FAIL(CLIQ_ERR_ARGUMENT,
                      "NVSHMEM allocates on all of its %d PEs together, but the communicator has %d "
                      "ranks",
                      count, order->size);
    CQ_TRY(cq_reach_gather(reach, own, &pe, sizeof pe, pes));
    cq_ranks seen = 0;
    for (int rank = 0; rank < order->size; rank++)
        seen |= cq_rank_bit(pes[rank]);
    return seen == cq_all_ranks(order->size)
               ? CLIQ_OK
               : CQ_FAIL(CLIQ_ERR_ARGUMENT, "the ranks belong to different NVSHMEM jobs");
}

/* ---- Blocks ---- */

static struct cq_pointer_facts describe(const struct cq_reach *reach, const void *address) {
    struct cq_pointer_facts facts;
    reach->gpu->driver->describe_pointer(address, &facts);
    return facts;
}

/* The first marked block of the present heap whose number is at least `least`. */
static struct block *next_marked(const struct cq_reach *reach, uint64_t least) {
    pthread_mutex_lock(&lock);
    struct block *block = blocks;
    while (block && (block->number < least || !block->is_marked ||
                     describe(reach, block->address).buffer_id != block->buffer_id))
        block = block->next;
    pthread_mutex_unlock(&lock);
    return block;
}

/* Puts `replacement` in the place of `block`; NULL stands for the end of the list. */
static void replace(struct block *block, struct block *replacement) {
    pthread_mutex_lock(&lock);
    struct block **link = &blocks;
    while (*link != block)
        link = &(*link)->next;
    *link = replacement;
    pthread_mutex_unlock(&lock);
    free(block);
}

static cliq_status give_back_marked(const struct cq_reach *reach, struct order *order) {
    for (uint64_t least = 0;;) {
        struct block *block = next_marked(reach, least);
        const uint64_t number = block ? block->number : NO_BLOCK;
        uint64_t numbers[CQ_MAX_RANKS];
        CQ_TRY(cq_gather_small(cq_reach_group(reach), &number, sizeof number, numbers));
        bool are_equal = true;
        for (int rank = 0; rank < order->size; rank++) {
            are_equal = are_equal && numbers[rank] == number;
            least = cq_max(least, numbers[rank]);
        }
        if (!block || least == NO_BLOCK)
            return CLIQ_OK;
        if (are_equal) {
            order->address = block->address;
            replace(block, block->next);
            CQ_TRY(run(reach, order, "nvshmem_free", free_errand));
        }
    }
}

static cliq_status take_block(struct cq_region *region, const struct cq_reach *reach, struct order *order) {
    uint64_t latest[CQ_MAX_RANKS];
    struct block *block = malloc(sizeof *block);
    cliq_status status = cq_reach_gather(reach, block ? CLIQ_OK : cq_fail_memory("a window"), &latest_number,
                                         sizeof latest_number, latest);
    for (int rank = 0; status == CLIQ_OK && rank < order->size; rank++)
        latest_number = cq_max(latest_number, latest[rank] + 1);
    if (status == CLIQ_OK)
        status = run(reach, order, "nvshmem_align", allocate_errand);
    if (status == CLIQ_OK && block && order->address) {
        *block =
            (struct block){NULL, latest_number, describe(reach, order->address).buffer_id, order->address};
        replace(NULL, block);
        region->allocation[region->rank] = latest_number;
    } else {
        free(block);
    }
    return status;
}

/* ---- Regions ---- */

static cliq_status find_parts(struct cq_region *region, const struct cq_reach *reach,
                              const struct order *order, const int *pes) {
    if (!order->address)
        return CQ_FAIL(CLIQ_ERR_MEMORY,
                       "NVSHMEM's heap has no room for %zu bytes; see NVSHMEM_SYMMETRIC_SIZE and "
                       "NVSHMEM_MAX_MEMORY_PER_GPU",
                       order->bytes);
    const struct cq_pointer_facts facts = describe(reach, order->address);
    if (facts.kind != CQ_DEVICE_MEMORY || facts.ordinal != reach->gpu->facts.ordinal)
        return CQ_FAIL(CLIQ_ERR_ARGUMENT, "NVSHMEM's heap is not on GPU %d, which is the communicator's",
                       reach->gpu->facts.ordinal);
    for (int rank = 0; cq_source_may_map(reach) && rank < order->size; rank++)
        region->part[rank] = order->nvshmem.peer_address(order->address, pes[rank]);
    region->part[order->rank] = order->address;
    return CLIQ_OK;
}

static cliq_status find_multicast(struct cq_region *region, const struct cq_reach *reach,
                                  const struct order *order) {
    char *address = order->nvshmem.multicast_address(CQ_NVSHMEM_WORLD, order->address);
    const cliq_status verdict = cq_agree(
        cq_reach_group(reach),
        address ? CLIQ_OK : CQ_FAIL(CLIQ_ERR_UNSUPPORTED, "NVSHMEM's heap has no multicast address"));
    region->multicast = verdict == CLIQ_OK ? address : NULL;
    return cq_reach_note_multicast(reach, verdict);
}

static cliq_status create(struct cq_region *region, const struct cq_reach *reach, struct order *order,
                          bool wants_multicast) {
    int pes[CQ_MAX_RANKS];
    CQ_TRY(start_if_needed(reach, order));
    CQ_TRY(find_pes(reach, order, pes));
    CQ_TRY(give_back_marked(reach, order));
    CQ_TRY(take_block(region, reach, order));
    CQ_TRY(cq_source_conclude(region, reach, find_parts(region, reach, order, pes)));
    return wants_multicast && region->is_whole ? find_multicast(region, reach, order) : CLIQ_OK;
}

cliq_status cq_nvshmem_create(struct cq_region *region, const struct cq_reach *reach,
                              enum cq_region_use use) {
    if (reach->has_threads)
        return CQ_FAIL(CLIQ_ERR_UNSUPPORTED,
                       "NVSHMEM needs a process for each rank, but some ranks are threads");
    struct order order = {.rank = region->rank, .size = region->parts, .bytes = region->part_bytes};
    const bool was_in_use = atomic_exchange(&is_in_use, true);
    cliq_status verdict = cq_agree(cq_reach_group(reach),
                                   was_in_use ? CQ_FAIL(CLIQ_ERR_UNSUPPORTED,
                                                        "another thread is inside NVSHMEM, or was left there "
                                                        "when a rank failed")
                                              : cq_nvshmem_load(&order.nvshmem));
    if (verdict == CLIQ_OK && !was_in_use)
        verdict = create(region, reach, &order, use == CQ_FOR_DATA && reach->findings->may_multicast);
    if (!was_in_use)
        atomic_store(&is_in_use, order.is_stranded);
    return verdict;
}

void cq_nvshmem_destroy(struct cq_region *region) {
    pthread_mutex_lock(&lock);
    for (struct block *block = blocks; block; block = block->next)
        block->is_marked |= block->number == region->allocation[region->rank];
    pthread_mutex_unlock(&lock);
}
