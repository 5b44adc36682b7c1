/* The code object for AMD GPUs: the common kernels, and one of its own. */
#include "device/kernels/hip_batch.h"
#include "device/kernels/kernels.cu"

/* HIP's own stream waits are promised only on signal memory, and most versions cannot capture them in a
 * graph. Like those, this has no deadline: the keeper ends it by writing the word. */
extern "C" __global__ void cliq_stream_ops(const cq_hip_batch batch) {
    for (uint64_t i = 0; i < batch.count; i++) {
        const cq_hip_step step = batch.step[i];
        if (!step.is_wait)
            store_release(step.word, step.value);
        while (step.is_wait && ((load_acquire(step.word) & step.value) != 0) != step.until_any)
            relax();
    }
}
