#include "run/supervisor.c" /* NOLINT(bugprone-suspicious-include) */

#include <sys/socket.h>

#include "fuzz.h"

/* In place of the rest of the command. */
void kill_descendants(void) {
    abort();
}

void complain(const char *format, ...) {
    (void)format;
}

void quit(int status, const char *format, ...) {
    (void)status, (void)format;
    abort();
}

/* What ranks tell `cliq run`, which uses the ranks in it as indices. */
void fuzz_notices(struct input input) {
    static struct job job;
    static const struct plan plan = {.ranks = 3};
    int pair[2];
    job.plan = &plan;
    job.first_failed = job.went_first = job.aborter = NOBODY;
    make_pair(SOCK_SEQPACKET, input.bytes, input.left, pair);
    read_notice(&job, pair[0]);
    MUST(job.went_first >= NOBODY && job.went_first < plan.ranks && job.aborter >= NOBODY &&
         job.aborter < plan.ranks);
    close_pair(pair);
}
