#include "memory/signals.h"

#include "boot/meet.h"
#include "memory/lookout.h"

static cliq_status upload(const struct cq_driver *driver, void *to, const void *from, size_t bytes) {
    void *stream;
    CQ_TRY(driver->create_stream(&stream));
    cliq_status status = driver->copy(to, from, bytes, stream);
    if (status == CLIQ_OK)
        status = driver->synchronize_stream(stream);
    driver->destroy_stream(stream);
    return status;
}

static cliq_status fill_state(const struct cq_region *signals, const struct cq_reach *reach,
                              const struct cq_region *window) {
    if (!signals->is_whole || !window->is_whole)
        return CQ_FAIL(CLIQ_ERR_UNSUPPORTED,
                       "kernels cannot reach each other, since some of the GPUs have no "
                       "peer access or CLIQ_GPU_STAGING is host");
    struct cliq_device_state_ state = {.timeout = cq_reach_group(reach)->seat.timeout};
    for (int rank = 0; rank < window->parts; rank++) {
        state.part[rank] = cq_region_part(window, rank);
        state.counters[rank] = (struct cliq_device_counters_ *)(cq_region_part(signals, rank) + sizeof state);
    }
    struct cq_visit visit;
    CQ_TRY(cq_gpu_enter(reach->gpu, &visit));
    cliq_status status = cq_lookout_find(reach, &state.news);
    if (status == CLIQ_OK)
        status = upload(reach->gpu->driver, cq_region_part(signals, signals->rank), &state, sizeof state);
    cq_gpu_leave(&visit);
    return status;
}

cliq_status cq_signals_create(struct cq_region *signals, const struct cq_reach *reach,
                              const struct cq_region *window) {
    const size_t counters = (size_t)CLIQ_DEVICE_USES_ * CLIQ_DEVICE_CHANNELS * (size_t)window->parts;
    const size_t bytes = sizeof(struct cliq_device_state_) + counters * sizeof(struct cliq_device_counters_);
    CQ_TRY(cq_region_create_device(signals, reach, bytes, CQ_FOR_FLAGS, CLIQ_OK));
    const cliq_status verdict = cq_agree(cq_reach_group(reach), fill_state(signals, reach, window));
    if (verdict != CLIQ_OK)
        cq_region_destroy(signals);
    return verdict;
}
