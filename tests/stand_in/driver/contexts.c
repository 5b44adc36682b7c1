#include "contexts.h"

#include <unistd.h>

#include "engine.h"
#include "machine.h"
#include "ranges.h"
#include "settings.h"
#include "streams.h"

enum { DEEPEST_STACK = 16 };

static enum { UNINITIALIZED, INITIALIZED, FORKED } state;
static struct CUctx_st contexts[MOST_DEVICES];
static _Thread_local CUcontext stack[DEEPEST_STACK];
static _Thread_local int depth;

bool is_initialized(void) {
    return state == INITIALIZED;
}

/* As with the real driver, CUDA does not survive a fork. */
static void forget_after_fork(void) {
    state = FORKED;
    pthread_mutex_init(&driver_lock, NULL);
}

CUresult cuInit(unsigned flags) {
    ENTER(BEFORE_INIT);
    REQUIRE(flags == 0, "flags must be 0");
    if (state != UNINITIALIZED)
        return state == FORKED ? CUDA_ERROR_NOT_INITIALIZED : CUDA_SUCCESS;
    read_settings();
    if (!settings.visible)
        return CUDA_ERROR_NO_DEVICE;
    for (int ordinal = 0; ordinal < settings.visible; ordinal++)
        contexts[ordinal] = (struct CUctx_st){ordinal, settings.number_of[ordinal]};
    join_machine();
    reserve_arena();
    start_engine();
    pthread_atfork(NULL, NULL, forget_after_fork);
    if (settings.checks_leaks)
        check_leaks_at_exit();
    state = INITIALIZED;
    return CUDA_SUCCESS;
}

CUcontext context_of(int ordinal) {
    return ordinal >= 0 && ordinal < settings.visible ? &contexts[ordinal] : NULL;
}

int ordinal_of(int number) {
    int ordinal = settings.visible - 1;
    while (ordinal >= 0 && settings.number_of[ordinal] != number)
        ordinal--;
    return ordinal;
}

bool can_reach(int number, int other_number) {
    return number == other_number || settings.has_peer_access;
}

static CUcontext live(CUcontext context) {
    REQUIRE(context >= contexts && context < contexts + settings.visible, "%p is no context",
            (void *)context);
    REQUIRE(context->retains, "the context of device %d has been released", context->ordinal);
    return context;
}

CUcontext current_context(void) {
    REQUIRE(depth, "the thread has no current context");
    return live(stack[depth - 1]);
}

void await_turn(CUcontext context) {
    while (context->obstruction)
        await_change();
}

void obstruct(CUcontext context, bool lets_copies_pass) {
    await_turn(context);
    context->lets_copies_pass = lets_copies_pass;
    context->obstruction = caller.activity;
}

void clear_obstruction(CUcontext context) {
    context->obstruction = NULL;
    announce_change();
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
    ENTER(PLAIN);
    if (!(*context = context_of(device)))
        return CUDA_ERROR_INVALID_DEVICE;
    (*context)->retains++;
    count(STAND_IN_CONTEXT_RETAINS, !caller.is_in_runtime);
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRelease(CUdevice device) {
    ENTER(UNDOES);
    CUcontext context = live(context_of(device));
    if (context->retains == 1)
        drain_obstructing(context);
    if (--context->retains == 0)
        context->peers = 0;
    count(STAND_IN_CONTEXT_RETAINS, -1);
    return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext *context) {
    ENTER(PLAIN);
    *context = depth ? stack[depth - 1] : NULL;
    return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext context) {
    ENTER(PLAIN);
    depth -= depth > 0;
    if (context)
        stack[depth++] = live(context);
    return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) {
    ENTER(PLAIN);
    REQUIRE(depth < DEEPEST_STACK, "the thread has pushed %d contexts, and popped none of them", depth);
    stack[depth++] = live(context);
    return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext *context) {
    ENTER(UNDOES);
    REQUIRE(depth, "the thread has no current context");
    depth--;
    if (context)
        *context = stack[depth];
    return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice *device) {
    ENTER(PLAIN);
    if (!depth)
        return CUDA_ERROR_INVALID_CONTEXT;
    *device = current_context()->ordinal;
    return CUDA_SUCCESS;
}

CUresult cuCtxGetId(CUcontext context, unsigned long long *id) {
    ENTER(PLAIN);
    *id = 1 + (unsigned)(context ? live(context) : current_context())->ordinal;
    return CUDA_SUCCESS;
}

CUresult cuCtxEnablePeerAccess(CUcontext peer, unsigned flags) {
    ENTER(IN_CONTEXT);
    CUcontext context = current_context();
    REQUIRE(flags == 0, "flags must be 0");
    if (live(peer) == context || !can_reach(context->number, peer->number))
        return CUDA_ERROR_PEER_ACCESS_UNSUPPORTED;
    if (context->peers & 1U << peer->number)
        return CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED;
    context->peers |= 1U << peer->number;
    return CUDA_SUCCESS;
}
