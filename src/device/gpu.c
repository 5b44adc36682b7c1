#include "device/gpu.h"

#include <pthread.h>
#include <stdlib.h>

#include "base/error.h"
#include "base/machine.h"
#include "base/shared.h"
#include "device/copier.h"
#include "device/reaper.h"

#define MOST_RETIRED_BYTES (4 * CQ_MIB)

struct pinned {
    struct pinned *next;
    void *address;
    size_t bytes;
    bool is_retired;
};

struct record {
    struct cq_gpu gpu;
    struct record *next;
    unsigned users;
    int retained_ordinal; /* of the primary context that this record keeps alive, or -1 */
    void *module;
    struct pinned *pinned;
    size_t retired_bytes;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct record *records;

cliq_status cq_gpu_enter(const struct cq_gpu *gpu, struct cq_visit *visit) {
    *visit = (struct cq_visit){.driver = gpu->driver};
    CQ_TRY(gpu->driver->push_context(gpu->context));
    visit->capture_mode = gpu->driver->relax_capture();
    return CLIQ_OK;
}

void cq_gpu_leave(const struct cq_visit *visit) {
    visit->driver->restore_capture(visit->capture_mode);
    visit->driver->pop_context();
}

static cliq_status find_kernels(struct cq_gpu *gpu, void *module) {
    enum {
        SUMS = 1 << CQ_SUM_F32 | 1 << CQ_SUM_F16 | 1 << CQ_SUM_BF16,
        EVEN = SUMS | 1 << CQ_GENERAL | 1 << CQ_MOVE
    };
    static const char *const variants[CQ_GPU_VARIANTS] = {"f32", "f16", "bf16", "general", "move", "uneven"};
    static const struct {
        const char *name;
        unsigned variants;
    } algorithms[CQ_GPU_ALGORITHMS] = {
        [CQ_ONE_SHOT] = {"one_shot", EVEN},
        [CQ_TWO_SHOT] = {"two_shot", EVEN | 1 << CQ_UNEVEN},
        [CQ_DELEGATED] = {"delegated", EVEN | 1 << CQ_UNEVEN},
        [CQ_FUSED_NORM] = {"fused_norm", SUMS},
        [CQ_NORMALIZE_ROWS] = {"normalize_rows", SUMS},
        [CQ_RECEIVE_KERNEL] = {"receive", 1 << CQ_MOVE},
        [CQ_STAGE] = {"stage", 1 << CQ_MOVE},
    };
    for (int i = 0; i < CQ_GPU_ALGORITHMS; i++) {
        for (int j = 0; j < CQ_GPU_VARIANTS; j++) {
            if (algorithms[i].variants >> j & 1)
                CQ_TRY(gpu->driver->find_kernel(module,
                                                cq_phrase("cliq_%s_%s", algorithms[i].name, variants[j]).text,
                                                &gpu->kernel[i][j]));
        }
    }
    return CLIQ_OK;
}

static cliq_status load(struct record *record) {
    struct cq_gpu *gpu = &record->gpu;
    CQ_TRY(cq_reaper_create(gpu, &gpu->reaper));
    CQ_TRY(cq_random_bytes(&gpu->context_id, sizeof gpu->context_id));
    CQ_TRY(gpu->driver->describe(&gpu->facts));
    CQ_TRY(gpu->driver->granularity(gpu->facts.ordinal, &gpu->granularity));
    CQ_TRY(cq_copier_create(gpu->driver, &gpu->copier));
    CQ_TRY(gpu->driver->load_kernels(&record->module));
    return find_kernels(gpu, record->module);
}

static void destroy(struct record *record) {
    const struct cq_driver *driver = record->gpu.driver;
    struct cq_visit visit;
    cq_reaper_destroy(record->gpu.reaper);
    const bool entered = cq_gpu_enter(&record->gpu, &visit) == CLIQ_OK;
    for (struct pinned *pinned; (pinned = record->pinned); free(pinned)) {
        record->pinned = pinned->next;
        driver->unpin(pinned->address);
        cq_shared_unmap(pinned->address, pinned->bytes);
    }
    cq_copier_destroy(entered ? driver : NULL, record->gpu.copier);
    if (entered && record->module)
        driver->unload_kernels(record->module);
    if (entered)
        cq_gpu_leave(&visit);
    if (record->retained_ordinal >= 0)
        driver->release_primary_context(record->retained_ordinal);
    free(record);
}

/* Called under the lock. */
static cliq_status find_or_create(const struct cq_driver *driver, void *context, struct record **found) {
    for (*found = records; *found; *found = (*found)->next) {
        if ((*found)->gpu.context == context)
            return CLIQ_OK;
    }
    struct record *record = malloc(sizeof *record);
    if (!record)
        return cq_fail_memory("a GPU's record");
    *record = (struct record){.gpu = {driver, context}, .next = records, .retained_ordinal = -1};
    struct cq_visit visit;
    cliq_status status = cq_gpu_enter(&record->gpu, &visit);
    if (status == CLIQ_OK) {
        status = load(record);
        cq_gpu_leave(&visit);
    }
    if (status == CLIQ_OK)
        records = *found = record;
    else
        destroy(record);
    return status;
}

cliq_status cq_gpu_open(int choice, struct cq_gpu **gpu) {
    *gpu = NULL;
    const struct cq_driver *driver = NULL;
    if (choice != CLIQ_GPU_NONE)
        CQ_TRY(cq_driver_find(choice != CLIQ_GPU_CURRENT, &driver));
    if (!driver)
        return CLIQ_OK;
    void *context;
    int ordinal = choice - CLIQ_GPU(0); /* -1 for the current context */
    CQ_TRY(ordinal < 0 ? driver->current_context(&context)
                       : driver->retain_primary_context(ordinal, &context));
    if (!context)
        return CLIQ_OK;

    struct record *record;
    pthread_mutex_lock(&lock);
    const cliq_status status = find_or_create(driver, context, &record);
    if (status == CLIQ_OK) {
        record->users++;
        *gpu = &record->gpu;
        if (record->retained_ordinal < 0) {
            record->retained_ordinal = ordinal;
            ordinal = -1;
        }
    }
    pthread_mutex_unlock(&lock);
    if (ordinal >= 0)
        driver->release_primary_context(ordinal);
    return status;
}

void cq_gpu_retain(struct cq_gpu *gpu) {
    pthread_mutex_lock(&lock);
    ((struct record *)gpu)->users++;
    pthread_mutex_unlock(&lock);
}

void cq_gpu_release(struct cq_gpu *gpu) {
    struct record *record = (struct record *)gpu;
    if (!record)
        return;
    /* The lock is held throughout, so that no new communicator starts a kernel that this would wait for. */
    pthread_mutex_lock(&lock);
    if (--record->users == 0) {
        struct record **link = &records;
        while (*link != record)
            link = &(*link)->next;
        *link = record->next;
        destroy(record);
    }
    pthread_mutex_unlock(&lock);
}

cliq_status cq_gpu_pin_shared(struct cq_gpu *gpu, int fd, size_t bytes, void **host, void **device) {
    struct record *record = (struct record *)gpu;
    struct pinned *pinned = calloc(1, sizeof *pinned);
    if (!pinned)
        return cq_fail_memory("a pinned mapping");
    pinned->bytes = bytes;
    cliq_status status = cq_shared_map(fd, bytes, &pinned->address);
    if (status == CLIQ_OK)
        status = gpu->driver->pin(pinned->address, bytes, device);
    if (status != CLIQ_OK) {
        cq_shared_unmap(pinned->address, bytes);
        free(pinned);
        return status;
    }
    *host = pinned->address;
    pthread_mutex_lock(&lock);
    pinned->next = record->pinned;
    record->pinned = pinned;
    pthread_mutex_unlock(&lock);
    return CLIQ_OK;
}

void cq_gpu_retire_pinned(struct cq_gpu *gpu, void *host) {
    struct record *record = (struct record *)gpu;
    pthread_mutex_lock(&lock);
    for (struct pinned *pinned = record->pinned; pinned; pinned = pinned->next) {
        if (pinned->address == host) {
            pinned->is_retired = true;
            record->retired_bytes += pinned->bytes;
        }
    }
    const bool has_added_up = record->retired_bytes >= MOST_RETIRED_BYTES;
    for (struct pinned **link = &record->pinned; has_added_up && *link;) {
        struct pinned *pinned = *link;
        if (pinned->is_retired &&
            cq_reaper_post(gpu->reaper, gpu->driver->unpin, pinned->address, pinned->bytes)) {
            record->retired_bytes -= pinned->bytes;
            *link = pinned->next;
            free(pinned);
        } else {
            link = &pinned->next;
        }
    }
    pthread_mutex_unlock(&lock);
}

struct cq_graph_ties *cq_graph_ties_create(void) {
    struct cq_graph_ties *ties = malloc(sizeof *ties);
    if (ties)
        *ties = (struct cq_graph_ties){.references = 1, .latest_capture = UINT64_MAX};
    return ties;
}

cliq_status cq_graph_ties_add(struct cq_graph_ties *ties, const struct cq_gpu *gpu,
                              const struct cq_stream_state *capturing) {
    if (ties->latest_capture == capturing->capture)
        return CLIQ_OK;
    atomic_fetch_add(&ties->references, 1);
    CQ_TRY(gpu->driver->tie_to_graph(capturing->graph, cq_graph_ties_release, ties));
    ties->latest_capture = capturing->capture;
    return CLIQ_OK;
}

void cq_graph_ties_release(void *ties) {
    if (ties && atomic_fetch_sub(&((struct cq_graph_ties *)ties)->references, 1) == 1)
        free(ties);
}
