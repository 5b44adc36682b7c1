/* Makes the calls fail that a test has chosen. */
#include <string.h>

#include "core.h"

enum { MOST_FUNCTIONS = 256, LONGEST_NAME = 64 };

static struct tally {
    const char *symbol;
    char name[LONGEST_NAME]; /* without the symbol's version */
    long calls;
} tallies[MOST_FUNCTIONS];

static struct {
    bool is_set;
    struct stand_in_failure failure;
    pthread_t thread;
    int calls;
    const char *failed;
} plan;

static struct tally *tally_of(const char *symbol) {
    struct tally *tally = tallies;
    while (tally->symbol && tally->symbol != symbol)
        tally++;
    if (!tally->symbol) {
        tally->symbol = symbol;
        memcpy(tally->name, symbol, least(strcspn(symbol, "_"), LONGEST_NAME - 1));
    }
    return tally;
}

CUresult consult_plan(const char *function, bool undoes) {
    const struct stand_in_failure *failure = &plan.failure;
    struct tally *tally = tally_of(function);
    tally->calls++;
    if (!plan.is_set || (failure->only_this_thread && !pthread_equal(plan.thread, pthread_self())) ||
        (failure->function ? strcmp(failure->function, tally->name) != 0 : undoes))
        return CUDA_SUCCESS;
    if (failure->nth && ++plan.calls != failure->nth)
        return CUDA_SUCCESS;
    plan.failed = tally->name;
    return failure->error ? (CUresult)failure->error : CUDA_ERROR_UNKNOWN;
}

void stand_in_fail(struct stand_in_failure failure) {
    pthread_mutex_lock(&driver_lock);
    plan = (__typeof__(plan)){true, failure, pthread_self()};
    pthread_mutex_unlock(&driver_lock);
}

const char *stand_in_stop_failing(void) {
    pthread_mutex_lock(&driver_lock);
    const char *failed = plan.failed;
    plan = (__typeof__(plan)){false};
    pthread_mutex_unlock(&driver_lock);
    return failed;
}

long stand_in_calls(const char *function) {
    long calls = 0;
    pthread_mutex_lock(&driver_lock);
    for (const struct tally *tally = tallies; tally->symbol; tally++)
        calls += strcmp(tally->name, function) == 0 ? tally->calls : 0;
    pthread_mutex_unlock(&driver_lock);
    return calls;
}
