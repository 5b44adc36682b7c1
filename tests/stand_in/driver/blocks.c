#include "blocks.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "engine.h"
#include "identity.h"

enum { MOST_THREADS = THREADS_PER_MULTIPROCESSOR, LANES = 32, MOST_SHARED = 48 * 1024, SAVED_REGISTERS = 6 };
/* No power of two, lest the tops of all stacks fall in the same cache sets. */
#define STACK_BYTES (8 * KIB + 320)
/* The stacks are small and close, to spare the TLB. A last message may overflow one, down into this margin.
 */
#define MARGIN (64 * KIB)

enum state { READY, AT_BARRIER, WITH_LANES, ENDED, STATES };

struct block {
    struct block *next_spare;
    char *stacks;
    struct grid grid;
    unsigned index;
    unsigned threads_in[STATES];
    bool vote, verdict;
    bool is_stuck;
    char *shared_variable;
    size_t shared_bytes;
    uint8_t state[MOST_THREADS];
    bool is_polling[MOST_THREADS];
    void *stack_pointer[MOST_THREADS]; /* NULL until the thread has started */
    uint32_t lane_value[MOST_THREADS];
    char shared[MOST_SHARED]; /* its copy, while other blocks run */
};

struct running running;
static struct block *current;
static struct block *spares;
static void *engine_stack_pointer;
/* In a round, each ready thread has one turn. */
static unsigned turns[MOST_THREADS], turn_count, next_turn;

/* Saves the registers that a callee must keep, and goes on where the other stack left off. */
void switch_stacks(void **own, void *other);
__asm__(".text\n"
        ".hidden switch_stacks\n"
        ".globl switch_stacks\n"
        "switch_stacks:\n"
        "    push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15\n"
        "    mov %rsp, (%rdi)\n"
        "    mov %rsi, %rsp\n"
        "    pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp\n"
        "    ret\n");

static void run_thread(void);

static void *fresh_stack(unsigned thread) {
    uintptr_t *top = (uintptr_t *)(current->stacks + (thread + 1) * STACK_BYTES);
    top[-1] = 0;
    top[-2] = (uintptr_t)run_thread;
    return top - 2 - SAVED_REGISTERS;
}

static void pass_on(void **own) {
    if (next_turn == turn_count) {
        switch_stacks(own, engine_stack_pointer);
        return;
    }
    const unsigned thread = turns[next_turn++];
    if (next_turn < turn_count)
        __builtin_prefetch(current->stack_pointer[turns[next_turn]]);
    running.thread.x = thread;
    running.polls = running.loads = 0;
    switch_stacks(own, current->stack_pointer[thread] ? current->stack_pointer[thread] : fresh_stack(thread));
}

static void set_state(unsigned thread, enum state state) {
    current->threads_in[current->state[thread]]--;
    current->threads_in[state]++;
    current->state[thread] = (uint8_t)state;
}

static void pause_thread(enum state state, bool was_polling) {
    const unsigned thread = running.thread.x;
    REQUIRE((char *)__builtin_frame_address(0) > current->stacks + thread * STACK_BYTES + KIB,
            "the stack is full");
    running.has_advanced |= !(was_polling && current->is_polling[thread]);
    current->is_polling[thread] = was_polling;
    set_state(thread, state);
    pass_on(&current->stack_pointer[thread]);
}

static void run_thread(void) {
    current->grid.function(current->grid.argument);
    pause_thread(ENDED, false);
    abort();
}

/* ---- For kernels ---- */

void end_turn(bool was_polling) {
    pause_thread(READY, was_polling);
}

bool meet_block(bool vote) {
    current->vote |= vote;
    pause_thread(AT_BARRIER, false);
    return current->verdict;
}

void meet_lanes(void) {
    pause_thread(WITH_LANES, false);
}

uint32_t swap_with_lane(uint32_t value, unsigned distance) {
    current->lane_value[running.thread.x] = value;
    meet_lanes();
    const unsigned other = running.thread.x ^ distance % LANES;
    REQUIRE(current->state[other] != ENDED, "thread %u has ended, and cannot swap", other);
    value = current->lane_value[other];
    meet_lanes();
    return value;
}

void declare_shared(char *start, const char *end) {
    if (current->shared_variable == start)
        return;
    REQUIRE(!current->shared_variable, "the stand-in lacks kernels with several shared variables");
    REQUIRE(end - start <= MOST_SHARED, "%td bytes of shared memory are too many", end - start);
    current->shared_variable = start;
    current->shared_bytes = (size_t)(end - start);
    memset(start, 0xa5, current->shared_bytes);
}

/* ---- For the engine ---- */

const char *running_thread(void) {
    static char text[64];
    if (!current || !caller.is_engine)
        return "";
    snprintf(text, sizeof text, "block %u, thread %u: ", running.block.x, running.thread.x);
    return text;
}

static char *allocate_stacks(void) {
    const size_t bytes = round_up(MARGIN + MOST_THREADS * STACK_BYTES, GRANULE);
    char *memory = aligned_alloc(GRANULE, bytes);
    MUST(memory);
    madvise(memory, bytes, MADV_HUGEPAGE);
    return memory + MARGIN;
}

struct block *start_block(struct grid grid, unsigned index) {
    struct block *block = spares;
    if (block) {
        spares = block->next_spare;
    } else {
        block = zeroed(sizeof *block);
        block->stacks = allocate_stacks();
    }
    memset(&block->grid, 0, offsetof(struct block, lane_value) - offsetof(struct block, grid));
    block->grid = grid;
    block->index = index;
    block->threads_in[READY] = grid.threads;
    return block;
}

/* Threads that have ended count as having arrived. */
static void release_if_all_are(enum state state, unsigned first, unsigned end) {
    for (unsigned thread = first; thread < end; thread++) {
        if (current->state[thread] != state && current->state[thread] != ENDED)
            return;
    }
    for (unsigned thread = first; thread < end; thread++) {
        if (current->state[thread] == state)
            set_state(thread, READY);
    }
}

static void release_meetings(void) {
    const unsigned threads = current->grid.threads;
    const unsigned *threads_in = current->threads_in;
    for (unsigned first = 0; threads_in[WITH_LANES] && first < threads; first += LANES)
        release_if_all_are(WITH_LANES, first, (unsigned)least(first + LANES, threads));
    if (threads_in[AT_BARRIER] + threads_in[ENDED] == threads) {
        current->verdict = current->vote;
        current->vote = false;
        release_if_all_are(AT_BARRIER, 0, threads);
    }
    REQUIRE(threads_in[READY] || threads_in[ENDED] == threads,
            "the block is deadlocked: %u threads wait for all, and %u for their lanes",
            threads_in[AT_BARRIER], threads_in[WITH_LANES]);
}

/* Kernels count their polls, to know when to look for trouble. The engine may doze after each turn of a block
 * that is stuck, so such a turn has to hold hundreds. */
static unsigned polls_in_turn(void) {
    return current->is_stuck ? (unsigned)least(300, 4096 / (1 + turn_count)) : 4;
}

/* Upwards or downwards by lot, so that a missing barrier shows. */
static void run_round(void) {
    const unsigned threads = current->grid.threads;
    const bool is_downwards = draw_lot() % 2;
    turn_count = next_turn = 0;
    for (unsigned i = 0; turn_count < current->threads_in[READY]; i++) {
        turns[turn_count] = is_downwards ? threads - 1 - i : i;
        turn_count += current->state[turns[turn_count]] == READY;
    }
    running.most_polls = polls_in_turn();
    running.has_advanced = false;
    pass_on(&engine_stack_pointer);
    current->is_stuck = !running.has_advanced;
    release_meetings();
}

enum progress run_block(struct block *block) {
    enum progress progress = STUCK;
    current = block;
    running = (struct running){.block = {block->index}, {block->grid.threads}, {block->grid.blocks}};
    if (block->shared_variable)
        memcpy(block->shared_variable, block->shared, block->shared_bytes);
    do {
        run_round();
        if (running.has_advanced)
            progress = block->threads_in[READY] ? ADVANCED : FINISHED;
    } while (running.has_advanced && progress != FINISHED && draw_lot() % 8 != 0);
    current = NULL;
    if (progress == FINISHED) {
        block->next_spare = spares;
        spares = block;
    } else if (block->shared_variable) {
        memcpy(block->shared, block->shared_variable, block->shared_bytes);
    }
    return progress;
}
