/* Receives: a team of blocks for each sender copies from that rank's buffers. See coll/gpu_messages.c.
 *
 * Only a team's first thread reads host memory. It finds the next message, and publishes its address by
 * raising the inbox's `found` (release). Each block copies its part and counts itself. Once all have, the
 * first thread raises `taken`, so a block that starts late still reads the number that the others began with.
 */
#pragma once

#include "device/kernels/ranges.cuh"

CQ_DEVICE uint64_t *gate_from(const cq_launch &launch, int sender) {
    return &launch.board->member[sender].send_gate[launch.rank];
}

/* Returns how many parcels the sender's gate stands for. */
CQ_DEVICE uint32_t find_message(const cq_launch &launch, Notes &notes, const cq_receipt &receipt,
                                uint64_t number) {
    const int sender = static_cast<int>(receipt.from);
    cq_inbox *inbox = &launch.control->inbox[sender];
    const cq_control *senders = launch.control->of[sender];
    uint64_t gate = 0;
    if (!await<8>(launch, notes, sender,
                  [&] { return (gate = load_acquire(gate_from(launch, sender))) & CQ_FULL; }))
        return 0;
    const uint64_t index = cq_bits(gate, CQ_FIRST_PARCEL_SHIFT, CQ_PARCEL_BITS) + inbox->next_parcel;
    const cq_parcel *parcel = &senders->parcel[index % CQ_MOST_MESSAGES];
    const uint64_t bytes = load_acquire(&parcel->bytes);
    const uint64_t what = load_acquire(&parcel->what);
    const uint64_t location = load_acquire(&parcel->location);
    /* After a fault the sender's stream moves on, and may have been rewriting the parcel. */
    if (peek(&launch.board->stop)) {
        give_up(launch, notes, CQ_STOPPED, sender);
    } else if (bytes == receipt.bytes && (what == receipt.what || receipt.what == 0)) {
        poke(&inbox->source,
             static_cast<uint64_t>(reinterpret_cast<uintptr_t>(resolve(launch, notes, sender, location))));
        if (!peek(&notes.has_given_up))
            store_release(&inbox->found, number + 1);
    } else if (give_up(launch, notes, CQ_MESSAGES_DIFFER, sender)) {
        notes.own_call[0] = receipt.bytes;
        notes.own_call[1] = receipt.what;
        notes.peer_call[0] = bytes;
        notes.peer_call[1] = what;
    }
    return static_cast<uint32_t>(cq_bits(gate, CQ_PARCEL_COUNT_SHIFT, CQ_PARCEL_BITS));
}

CQ_DEVICE void finish_message(const cq_launch &launch, Notes &notes, int sender, uint32_t blocks,
                              uint32_t parcels) {
    cq_inbox *inbox = &launch.control->inbox[sender];
    if (!await(launch, notes, launch.rank, [&] { return peek(&inbox->blocks_done) == blocks; }))
        return;
    poke(&inbox->blocks_done, 0U);
    poke(&inbox->taken, peek(&inbox->taken) + 1);
    inbox->next_parcel = inbox->next_parcel + 1 < parcels ? inbox->next_parcel + 1 : 0;
    if (inbox->next_parcel == 0)
        store_release(gate_from(launch, sender), 0);
}

CQ_DEVICE bool receive_from(const cq_receive_launch &receive, Notes &notes, int sender, Team team) {
    const cq_launch &launch = receive.launch;
    cq_inbox *inbox = &launch.control->inbox[sender];
    uint64_t number = threadIdx.x == 0 ? peek(&inbox->taken) : 0;
#pragma unroll 1
    for (int i = 0; i < receive.count; i++) {
        const cq_receipt receipt = i < CQ_PASSED_RECEIPTS ? receive.receipt[i] : launch.control->receipt[i];
        if (static_cast<int>(receipt.from) != sender)
            continue;
        const uint32_t parcels = team.thread == 0 ? find_message(launch, notes, receipt, number) : 0;
        if (threadIdx.x == 0 && !peek(&notes.has_given_up) &&
            await(launch, notes, sender, [&] { return load_acquire(&inbox->found) > number; }))
            notes.in[sender] = resolve(launch, notes, sender, 2 * peek(&inbox->source));
        if (!all_is_well(launch, notes))
            return false;
        copy_range(team, notes.in[sender], ToBuffer{resolve(launch, notes, launch.rank, receipt.location)},
                   receipt.bytes);
        __syncthreads();
        if (threadIdx.x == 0) {
            __threadfence();
            atomicAdd(&inbox->blocks_done, 1U);
        }
        if (team.thread == 0)
            finish_message(launch, notes, sender, team.threads / CQ_BLOCK_THREADS, parcels);
        number++;
    }
    return all_is_well(launch, notes);
}

CQ_DEVICE void receive_all(const cq_receive_launch &receive, Notes &notes) {
    const cq_launch &launch = receive.launch;
    if (threadIdx.x == 0) {
        clear_notes(notes);
        if (peek(&launch.control->trouble))
            give_up(launch, notes, CQ_STOPPED, launch.rank);
    }
    bool is_well = all_is_well(launch, notes, threadIdx.x == 0);
    for_each_job(__popcll(launch.shape.senders), [&](int job, Team team) {
        uint64_t senders = launch.shape.senders;
        while (job-- > 0)
            senders &= senders - 1;
        is_well = is_well && receive_from(receive, notes, lowest(senders), team);
    });
}
