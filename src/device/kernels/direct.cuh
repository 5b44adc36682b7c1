/* Large collectives between ranks that run side by side: they meet, work on each other's buffers, and meet
 * again. */
#pragma once

#include "device/kernels/meeting.cuh"
#include "device/kernels/ranges.cuh"

CQ_DEVICE bool all_share_multicast(const cq_launch &launch, const Notes &notes, int word) {
    bool do_all = launch.call.word[word] != 0;
    for (int rank = 0; do_all && rank < launch.size; rank++)
        do_all = notes.call[rank].word[word] == launch.call.word[word];
    return do_all;
}

/* The bytes that a rank works out for all. They start at a whole number of warps' vectors. */
struct Share {
    uint64_t begin, end;
};

CQ_DEVICE Share own_share(const cq_launch &launch) {
    constexpr uint64_t GRAIN = 32 * CQ_VECTOR_BYTES;
    /* In 32 bits, since a wider division is a long subroutine. */
    const uint64_t grains = launch.bytes / GRAIN >> 32 ? launch.bytes / GRAIN / launch.size
                                                       : static_cast<uint32_t>(launch.bytes / GRAIN) /
                                                             static_cast<uint32_t>(launch.size);
    const uint64_t begin = grains * GRAIN * launch.rank;
    return {begin, launch.rank == launch.size - 1 ? launch.bytes : begin + grains * GRAIN};
}

/* Where all receivers get the same result, each rank works out one share and writes it to all. */
template <typename Arithmetic>
CQ_DEVICE void reduce_directly(const cq_launch &launch, const Notes &notes, Share share, char *multicast_out,
                               bool switch_adds) {
    if (!multicast_out && !switch_adds &&
        try_plain_allreduce<Arithmetic>(launch, notes, share.begin, share.end))
        return;
    const bool scatters = launch.shape.in_step != 0;
    const uint64_t offset = scatters ? launch.rank * launch.bytes : share.begin;
    const uint64_t bytes = scatters ? launch.bytes : share.end - share.begin;
    ToRanks to =
        scatters ? ToRanks{notes, launch.rank, launch.rank + 1, 0} : to_receivers(launch, notes, offset);
    to.multicast = multicast_out;
    if (!switch_adds)
        return reduce_range<Arithmetic>(launch, whole_grid(), offset, to, bytes);
    pass_items<uint4>(whole_grid(), to, 0, bytes, [&](uint64_t at) {
        return multimem_sum(launch.multicast_in + offset + at, static_cast<cliq_type>(launch.type));
    });
}

CQ_DEVICE void move_directly(const cq_launch &launch, const Notes &notes, Share share, char *multicast_out) {
    const cq_shape &shape = launch.shape;
    const bool is_broadcast = shape.in_step == 0 && shape.out_step == 0;
    if (is_broadcast || multicast_out) {
        const uint64_t offset = is_broadcast ? share.begin : launch.rank * launch.bytes;
        const uint64_t bytes = is_broadcast ? share.end - share.begin : launch.bytes;
        ToRanks to = to_receivers(launch, notes, offset);
        to.multicast = multicast_out;
        return copy_range(whole_grid(), is_broadcast ? notes.in[lowest(shape.senders)] + offset : launch.in,
                          to, bytes);
    }
    const int senders = has(shape.receivers, launch.rank) ? __popcll(shape.senders) : 0;
    for_each_job(senders, [&](int job, Team team) {
        /* Ranks start on different peers, so that none is read by all at once. */
        const int sender = senders == 1 ? lowest(shape.senders) : (launch.rank + job) % launch.size;
        const char *from = notes.in[sender] + launch.rank * shape.in_step;
        char *to = launch.out + sender * shape.out_step;
        if (from != to)
            copy_range(team, from, ToBuffer{to}, launch.bytes);
    });
}

template <typename Arithmetic>
CQ_DEVICE void two_shot(const cq_launch &launch, Notes &notes) {
    Share share;
    if (!begin_round(launch, notes, [&] { share = own_share(launch); }))
        return;
    announce_call_with_factor<Arithmetic>(launch, notes);
    if (!hear_calls<true>(launch, notes))
        return;
    const bool switch_adds = all_share_multicast(launch, notes, CQ_CALL_MULTICAST_IN);
    char *multicast_out =
        all_share_multicast(launch, notes, CQ_CALL_MULTICAST_OUT) ? launch.multicast_out : nullptr;
    if constexpr (Arithmetic::REDUCES)
        reduce_directly<Arithmetic>(launch, notes, share, multicast_out, switch_adds);
    else
        move_directly(launch, notes, share, multicast_out);
    if (switch_adds || multicast_out)
        multimem_fence();
    if (meet_when_done(launch, notes))
        end_round(launch, notes);
}

/* Each peer is told of its own block alone. */
CQ_DEVICE uint64_t uneven_word(const cq_uneven_launch &uneven, int rank) {
    const cq_pair &pair = uneven.pair[rank];
    const uint64_t word = uneven.launch.call.word[carried_word()];
    switch (carried_word()) {
    case CQ_CALL_IN: return pair.in_bytes ? word + 2 * pair.in_at : 0;
    case CQ_CALL_LOW: return pair.in_bytes & UINT32_MAX;
    case CQ_CALL_HIGH: return pair.in_bytes >> 32;
    default: return word;
    }
}

CQ_DEVICE void two_shot_uneven(const cq_uneven_launch &uneven, Notes &notes) {
    const cq_launch &launch = uneven.launch;
    if (!begin_round(launch, notes))
        return;
    if (carried_rank() < launch.size)
        announce_call(launch, notes, uneven_word(uneven, carried_rank()));
    if (!hear_calls<true>(launch, notes))
        return;
    if (const int rank = threadIdx.x; rank < launch.size) {
        const bool is_own = rank == launch.rank;
        const uint64_t given = is_own ? uneven.pair[rank].in_bytes : halves_of(notes.call[rank]);
        if (is_own)
            notes.in[rank] += uneven.pair[rank].in_at;
        if (given != uneven.pair[rank].out_bytes)
            give_up_on_counts(launch, notes, rank, given, launch.rank, uneven.pair[rank].out_bytes);
    }
    /* Even so the ranks meet again, since peers may be reading this one's input. */
    for_each_job(all_is_well(launch, notes) ? launch.size : 0, [&](int job, Team team) {
        const int sender = (launch.rank + job) % launch.size;
        char *to = launch.out + uneven.pair[sender].out_at;
        if (notes.in[sender] != to)
            copy_range(team, notes.in[sender], ToBuffer{to}, uneven.pair[sender].out_bytes);
    });
    if (meet_when_done(launch, notes))
        end_round(launch, notes);
}
