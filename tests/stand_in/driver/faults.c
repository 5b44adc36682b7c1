#include "faults.h"

#include <signal.h>
#include <ucontext.h>

#include "ranges.h"

/* Without the lock, which the thread may hold: the process is ending anyway. */
static const char *nature_of(const void *address) {
    const struct range *range = find_range(address);
    if (!range)
        return "where nothing is mapped";
    if (range->kind == MULTICAST)
        return "a multicast address, which only multimem instructions take";
    return caller.is_engine ? "to which no access has been given" : "which is device memory";
}

/* Any other fault happens again on return, and then takes its usual course. */
static void explain(int number, siginfo_t *signal, void *context) {
    if (!caller.is_engine && (number != SIGSEGV || !is_in_arena(signal->si_addr)))
        return;
    caller.instruction = (char *)((ucontext_t *)context)->uc_mcontext.gregs[REG_RIP];
    if (!caller.is_engine)
        misuse("the host touched %p, %s", signal->si_addr, nature_of(signal->si_addr));
    if (number == SIGILL || signal->si_code == SI_KERNEL)
        misuse("a trap, or an access that is misaligned or wild");
    misuse("an access to %p, %s", signal->si_addr, nature_of(signal->si_addr));
}

void explain_faults(void) {
    static char stack[64 * KIB];
    const struct sigaction action = {.sa_sigaction = explain,
                                     .sa_flags = (int)(SA_SIGINFO | SA_ONSTACK | SA_RESETHAND)};
    sigaltstack(&(stack_t){.ss_sp = stack, .ss_size = sizeof stack}, NULL);
    sigaction(SIGSEGV, &action, NULL);
    sigaction(SIGILL, &action, NULL);
}
