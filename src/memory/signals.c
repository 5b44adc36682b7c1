#include "memory/signals.h"

#include "boot/meet.h"
#include "device/copier.h"

static cliq_status fill_state(struct cq_signals *signals, const struct cq_reach *reach,
                              const struct cq_region *window) {
    if (!signals->region.is_whole || !window->is_whole)
        return CQ_FAIL(CLIQ_ERR_UNSUPPORTED,
                       "kernels cannot reach each other, since some of the GPUs have no "
                       "peer access or CLIQ_GPU_STAGING is host");
    struct cliq_device_state_ state = {.timeout = cq_reach_group(reach)->seat.timeout};
    for (int rank = 0; rank < window->parts; rank++) {
        state.part[rank] = cq_region_part(window, rank);
        state.counters[rank] =
            (struct cliq_device_counters_ *)(cq_region_part(&signals->region, rank) + sizeof state);
    }
    CQ_TRY(cq_lookout_join(reach, &signals->lookout, &state.news));
    return cq_gpu_upload(reach->gpu, cq_region_part(&signals->region, window->rank), &state, sizeof state);
}

cliq_status cq_signals_create(struct cq_signals *signals, const struct cq_reach *reach,
                              const struct cq_region *window) {
    const size_t counters = (size_t)CLIQ_DEVICE_USES_ * CLIQ_DEVICE_CHANNELS * (size_t)window->parts;
    const size_t bytes = sizeof(struct cliq_device_state_) + counters * sizeof(struct cliq_device_counters_);
    CQ_TRY(cq_region_create_device(&signals->region, reach, bytes, CQ_FOR_FLAGS, CLIQ_OK));
    const cliq_status verdict = cq_agree(cq_reach_group(reach), fill_state(signals, reach, window));
    if (verdict != CLIQ_OK)
        cq_signals_destroy(signals);
    return verdict;
}

void cq_signals_destroy(struct cq_signals *signals) {
    cq_region_destroy(&signals->region);
    cq_lookout_leave(signals->lookout);
    signals->lookout = NULL;
}
