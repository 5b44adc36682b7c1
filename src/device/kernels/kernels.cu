/* The all-reduce kernels. A barrier is an all-reduce of nothing. */
#include "device/kernels/arithmetic.cuh"
#include "device/kernels/meeting.cuh"

static __device__ __forceinline__ uint64_t thread_in_grid() {
    return static_cast<uint64_t>(blockIdx.x) * CQ_BLOCK_THREADS + threadIdx.x;
}

static __device__ __forceinline__ uint64_t threads_in_grid() {
    return static_cast<uint64_t>(gridDim.x) * CQ_BLOCK_THREADS;
}

/* ---- Straight from and to the ranks' buffers ---- */

/* Reduces items `begin` to `end`, of type Raw, counted from byte `offset` of every buffer. Each thread has
 * the loads of DEPTH items from BATCH ranks in flight together. Loads bypass L1, which peers' writes do not
 * reach. */
template <typename Format, typename Raw, int DEPTH, int BATCH>
static __device__ __forceinline__ void reduce_items(const Notes &notes, int size, cliq_op op, uint64_t offset,
                                                    uint64_t begin, uint64_t end) {
    const uint64_t stride = threads_in_grid();
    for (uint64_t item = begin + thread_in_grid(); item < end; item += DEPTH * stride) {
        Accumulator<Format, Raw> total[DEPTH];
#pragma unroll 1
        for (int first = 0; first < size; first += BATCH) {
            Raw raw[BATCH][DEPTH] = {};
#pragma unroll
            for (int i = 0; i < BATCH; i++) {
#pragma unroll
                for (int d = 0; d < DEPTH; d++) {
                    if (first + i < size && item + d * stride < end)
                        raw[i][d] = load_fresh(reinterpret_cast<const Raw *>(notes.in[first + i] + offset) +
                                               item + d * stride);
                }
            }
#pragma unroll
            for (int i = 0; i < BATCH; i++) {
#pragma unroll
                for (int d = 0; d < DEPTH; d++) {
                    if (first + i < size)
                        total[d].take(op, first + i == 0, raw[i][d]);
                }
            }
        }
#pragma unroll
        for (int d = 0; d < DEPTH; d++) {
            const Raw result = total[d].result(op, size);
            for (int rank = 0; rank < size && item + d * stride < end; rank++)
                reinterpret_cast<Raw *>(notes.out[rank] + offset)[item + d * stride] = result;
        }
    }
}

/* Reduces share `share` of `shares`, and writes it to every rank. */
template <typename Format, int DEPTH>
static __device__ __forceinline__ void reduce_share(const cq_launch &launch, const Notes &notes, cliq_op op,
                                                    unsigned share, unsigned shares) {
    using Element = typename Format::Stored;
    const auto misalignment = [](const char *address) {
        return reinterpret_cast<uintptr_t>(address) % CQ_VECTOR_BYTES;
    };
    /* Vectors need all buffers to be misaligned alike. */
    const uint64_t common = misalignment(notes.in[0]);
    bool are_alike = true;
    for (int rank = 0; rank < launch.size; rank++)
        are_alike =
            are_alike && misalignment(notes.in[rank]) == common && misalignment(notes.out[rank]) == common;
    const uint64_t head = are_alike ? min(-common % CQ_VECTOR_BYTES, launch.bytes) : launch.bytes;
    const uint64_t vectors = (launch.bytes - head) / CQ_VECTOR_BYTES;
    const uint64_t tail = head + vectors * CQ_VECTOR_BYTES;

    /* Shares start on a whole number of warps. */
    const auto boundary = [&](uint64_t items, unsigned at) {
        return at == 0 ? 0 : at == shares ? items : items / shares / 32 * 32 * at;
    };
    reduce_items<Format, uint4, DEPTH, 2>(notes, launch.size, op, head, boundary(vectors, share),
                                          boundary(vectors, share + 1));
    if (head == 0 && tail == launch.bytes)
        return;
#pragma unroll 1
    for (int end = 0; end < 2; end++) {
        const uint64_t elements = (end ? launch.bytes - tail : head) / sizeof(Element);
        reduce_items<Format, Element, 2, 2>(notes, launch.size, op, end ? tail : 0, boundary(elements, share),
                                            boundary(elements, share + 1));
    }
}

/* ---- Through packets ---- */

/* Each half holds four bytes of data under CQ_FULL, and is written whole, so data needs no flag of its own.
 */
struct alignas(16) Packet {
    uint64_t low, high;
};

static __device__ __forceinline__ void store_packet(Packet *packet, Packet value) {
    store_pair(&packet->low, value.low, value.high);
}

static __device__ __forceinline__ Packet load_packet(const Packet *packet) {
    Packet value;
    load_pair(&packet->low, value.low, value.high);
    return value;
}

/* A unit always belongs to the same block, so that block's parity governs its packets. */
static __device__ __forceinline__ Packet *packet_at(const cq_launch &launch, const Notes &notes, int receiver,
                                                    int sender, uint64_t at) {
    return reinterpret_cast<Packet *>(control_of(launch, receiver) + launch.layout.packets) +
           (parity(notes) * launch.size + sender) * launch.layout.units + at / CQ_UNIT_BYTES;
}

static __device__ __forceinline__ bool is_whole_unit(const cq_launch &launch, const char *buffer,
                                                     uint64_t at) {
    return reinterpret_cast<uintptr_t>(buffer) % CQ_UNIT_BYTES == 0 && at + CQ_UNIT_BYTES <= launch.bytes;
}

static __device__ __forceinline__ uint64_t load_unit(const cq_launch &launch, uint64_t at) {
    const char *in = address_in(launch.in, launch.call.word[CQ_CALL_IN]);
    if (is_whole_unit(launch, in, at))
        return *reinterpret_cast<const uint64_t *>(in + at);
    uint64_t unit = 0;
#pragma unroll
    for (int i = 0; i < CQ_UNIT_BYTES; i++) {
        if (at + i < launch.bytes)
            unit |= static_cast<uint64_t>(static_cast<uint8_t>(in[at + i])) << 8 * i;
    }
    return unit;
}

static __device__ __forceinline__ void store_unit(const cq_launch &launch, uint64_t at, uint64_t unit) {
    char *out = address_in(launch.out, launch.call.word[CQ_CALL_OUT]);
    if (is_whole_unit(launch, out, at)) {
        *reinterpret_cast<uint64_t *>(out + at) = unit;
        return;
    }
    for (int i = 0; i < CQ_UNIT_BYTES && at + i < launch.bytes; i++)
        out[at + i] = static_cast<char>(unit >> 8 * i);
}

static __device__ __forceinline__ void send_units(const cq_launch &launch, const Notes &notes,
                                                  uint64_t first_unit) {
    const uint64_t first = thread_in_grid() * CQ_UNIT_BYTES;
    for (uint64_t at = first; at < launch.bytes; at += threads_in_grid() * CQ_UNIT_BYTES) {
        const uint64_t unit = at == first ? first_unit : load_unit(launch, at);
        for (int rank = 0; rank < launch.size; rank++) {
            if (rank != launch.rank)
                store_packet(packet_at(launch, notes, rank, launch.rank, at),
                             {CQ_FULL | (unit & UINT32_MAX), CQ_FULL | unit >> 32});
        }
    }
}

template <typename Format>
static __device__ __forceinline__ void reduce_units(const cq_launch &launch, Notes &notes, cliq_op op,
                                                    uint64_t first_unit) {
    const uint64_t first = thread_in_grid() * CQ_UNIT_BYTES;
    for (uint64_t at = first; at < launch.bytes; at += threads_in_grid() * CQ_UNIT_BYTES) {
        const uint64_t own_unit = at == first ? first_unit : load_unit(launch, at);
        Accumulator<Format, uint64_t> total;
#pragma unroll 1
        for (int rank = 0; rank < launch.size; rank++) {
            uint64_t unit = own_unit;
            if (rank != launch.rank) {
                Packet *slot = packet_at(launch, notes, launch.rank, rank, at);
                Packet packet;
                if (!await(launch, notes, rank, [&] {
                        packet = load_packet(slot);
                        return packet.low != 0 && packet.high != 0;
                    }))
                    return;
                store_packet(slot, {0, 0});
                unit = (packet.low & UINT32_MAX) | packet.high << 32;
            }
            total.take(op, rank == 0, unit);
        }
        store_unit(launch, at, total.result(op, launch.size));
    }
}

/* ---- The algorithms. `Arithmetic::apply(launch, f)` calls f(format, op). ---- */

/* Every rank sends all its data to every other, and reduces for itself: one meeting. */
template <typename Arithmetic>
static __device__ __forceinline__ void one_shot(const cq_launch &launch, Notes &notes) {
    /* Loaded first, so that its latency hides behind that of begin_round. */
    const uint64_t first_unit = load_unit(launch, thread_in_grid() * CQ_UNIT_BYTES);
    if (!begin_round(launch, notes))
        return;
    send_units(launch, notes, first_unit);
    announce_call(launch, notes);
    if (!hear_calls<false>(launch, notes))
        return;
    Arithmetic::apply(launch, [&](auto format, cliq_op op) {
        reduce_units<decltype(format)>(launch, notes, op, first_unit);
    });
    if (all_is_well(launch, notes))
        end_round(launch, notes);
}

/* Every rank reduces one share, and writes it to all: two meetings, but the least traffic. */
template <typename Arithmetic>
static __device__ __forceinline__ void two_shot(const cq_launch &launch, Notes &notes) {
    if (!begin_round(launch, notes))
        return;
    announce_call(launch, notes);
    if (!hear_calls<true>(launch, notes))
        return;
    Arithmetic::apply(launch, [&](auto format, cliq_op op) {
        reduce_share<decltype(format), Arithmetic::DEPTH>(launch, notes, op, launch.rank, launch.size);
    });
    if (meet_when_done(launch, notes))
        end_round(launch, notes);
}

/* Rank 0 reduces for all; the streams have already met. See coll/gpu_delegated.c. */
template <typename Arithmetic>
static __device__ __forceinline__ void delegated(const cq_launch &launch, Notes &notes) {
    cq_control *control = own_control(launch);
    const int rank = threadIdx.x;
    if (rank == 0)
        clear_notes(notes);
    __syncthreads();
    if (rank == CQ_BLOCK_THREADS - 1 && blockIdx.x == 0)
        poke<uint64_t>(&launch.board->member[0].gate, 0);
    if (rank < launch.size) {
        const uint64_t *words = control->ticket[rank].word;
        const cq_ticket ticket = {{peek(words), peek(words + 1), peek(words + 2)}};
        const uint32_t trouble = peek(&control->trouble);
        notes.call[rank] = rank == 0 ? launch.call : cq_ticket_unpack(ticket);
        if (trouble || (rank != 0 && !(ticket.word[0] & CQ_FULL)))
            give_up(launch, notes, trouble ? CQ_STOPPED : CQ_CALLS_OVERLAP, rank);
        else
            accept_call(launch, notes, rank);
    }
    if (!all_is_well(launch, notes))
        return;

    /* The last block to have read the tickets voids them. The answer is not needed until the data is done. */
    const bool is_last =
        rank == 0 && (gridDim.x == 1 || atomicInc(&control->tickets_read, gridDim.x - 1) == gridDim.x - 1);
    Arithmetic::apply(launch, [&](auto format, cliq_op op) {
        reduce_share<decltype(format), Arithmetic::DEPTH>(launch, notes, op, 0, 1);
    });
    for (int peer = 1; is_last && peer < launch.size; peer++)
        control->ticket[peer].word[0] = 0;
}

template <typename Format>
struct Sum {
    static constexpr int DEPTH = 2;
    template <typename Body>
    static __device__ __forceinline__ void apply(const cq_launch &, Body body) {
        body(Format{}, CLIQ_SUM);
    }
};

struct General {
    static constexpr int DEPTH = 1;
    template <typename Body>
    static __device__ __forceinline__ void apply(const cq_launch &launch, Body body) {
        switch (launch.type) {
        case CLIQ_U8: return body(U8{}, launch.op);
        case CLIQ_I32: return body(I32{}, launch.op);
        case CLIQ_I64: return body(I64{}, launch.op);
        case CLIQ_F16: return body(F16{}, launch.op);
        case CLIQ_BF16: return body(BF16{}, launch.op);
        case CLIQ_F32: return body(F32{}, launch.op);
        case CLIQ_F64: return body(F64{}, launch.op);
        default: return;
        }
    }
};

#define KERNEL(algorithm, name, Arithmetic)                                                                  \
    CQ_KERNEL cliq_##algorithm##_##name(const CQ_ARGUMENT cq_launch launch) {                                \
        __shared__ Notes notes;                                                                              \
        algorithm<Arithmetic>(launch, notes); /* NOLINT(bugprone-macro-parentheses) */                       \
    }

#define KERNELS(algorithm)                                                                                   \
    KERNEL(algorithm, general, General)                                                                      \
    KERNEL(algorithm, sum_f32, Sum<F32>)                                                                     \
    KERNEL(algorithm, sum_f16, Sum<F16>)                                                                     \
    KERNEL(algorithm, sum_bf16, Sum<BF16>)

KERNELS(one_shot)
KERNELS(two_shot)
KERNELS(delegated)
