/* Two processes on one GPU that run kernels of their own between calls. If rank 0 did all the work, each call
 * would cost two context switches: to rank 1's kernel, and back. So whichever rank comes last does it, since
 * its context is the one on the GPU, and a call costs one switch.
 *
 *   rank 0:  also writes its ticket to rank 1, as an offer; its kernel has nothing to do if that was taken
 *   rank 1:  queues a kernel, which takes the offer if it is there, and else hands over as the stream would
 *
 * Rank 1's kernel marks the call as done in rank 0's control memory and then in its own gate, and its stream
 * goes on. Invariant: an offer is valid only while rank 0's stream waits in that very call, as whichever
 * kernel does the work voids it before either rank can go on.
 *
 * The ranks need not agree, so each guesses for itself whether this pays; if rank 1 had no kernel before the
 * call, its own costs two switches. A capture shows what lies between calls. Elsewhere, rank 0's kernel tells
 * by the gaps between calls, and rank 1 now and then stands aside so that it can go on measuring them. */
#include "coll/gpu.h"

enum { CALLS_BETWEEN_TRIALS = 32, CALLS_IN_TRIAL = 2 };

bool cq_turns_pay(const struct cq_queueing *queueing) {
    const struct cq_streams *streams = queueing->streams;
    const struct cq_stream_state *state = &queueing->state;
    if (!streams->launch.may_take_turns)
        return false;
    if (state->graph)
        return state->latest_node &&
               (state->capture != streams->latest_capture || state->latest_node != streams->latest_node);
    if (!__atomic_load_n(&streams->board->ranks_compute, __ATOMIC_RELAXED))
        return false;
    /* If the stream has run dry, the gaps may be the program's own. */
    return streams->group->rank == 0 || (streams->progress.queued % CALLS_BETWEEN_TRIALS >= CALLS_IN_TRIAL &&
                                         streams->gpu->driver->is_event_pending(streams->progress.latest));
}

cliq_status cq_turns_note_capture(const struct cq_queueing *queueing) {
    struct cq_streams *streams = queueing->streams;
    struct cq_stream_state state = {0};
    if (streams->launch.may_take_turns)
        CQ_TRY(cq_streams_inspect(streams, queueing->stream, &state));
    streams->latest_node = state.latest_node;
    return CLIQ_OK;
}
