#include "boot/launchers/kind.h"

#include <limits.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/parse.h"

bool cq_came_through_slurm(const struct cq_origin *origin) {
    return strncmp(origin->title, "slurmstepd", strlen("slurmstepd")) == 0;
}

int cq_variable_number(const char *variable) {
    const char *text = getenv(variable);
    uint64_t number;
    return text && cq_parse_number(text, &number) && number <= INT_MAX ? (int)number : -1;
}

cliq_status cq_seat_from_variables(struct cq_seat *seat, const char *launcher, const char *rank,
                                   const char *size) {
    seat->rank = cq_variable_number(rank);
    seat->size = cq_variable_number(size);
    if (seat->rank < 0 || seat->rank >= seat->size)
        return CQ_FAIL(CLIQ_ERR_ARGUMENT, "%s and %s do not describe a job; leave them to %s", rank, size,
                       launcher);
    return CLIQ_OK;
}

cliq_status cq_fail_several_hosts(const char *launcher, const char *remedy) {
    return CQ_FAIL(CLIQ_ERR_UNSUPPORTED,
                   "%s spread the job over several hosts, but cliq supports only one; %s", launcher, remedy);
}

/* FNV-1a, with the high bits folded down so that differently seeded sums are unrelated. */
static uint64_t stir(uint64_t sum, const char *text) {
    for (size_t i = 0, length = strlen(text); i <= length; i++) {
        sum = (sum ^ (unsigned char)text[i]) * UINT64_C(0x100000001b3);
        sum ^= sum >> 29;
    }
    return sum;
}

void cq_id_from_variables(const char *const *variables, struct cq_id *id) {
    uint64_t words[sizeof *id / sizeof(uint64_t)];
    for (size_t i = 0; i < CQ_COUNT_OF(words); i++) {
        words[i] = stir(UINT64_C(0xcbf29ce484222325), cq_phrase("%zu %u", i, geteuid()).text);
        for (const char *const *variable = variables; *variable; variable++) {
            const char *value = getenv(*variable);
            words[i] = stir(stir(words[i], *variable), value ? value : "");
        }
    }
    memcpy(id, words, sizeof *id);
}

cliq_status cq_seat_once(struct cq_kept_seat *kept, cliq_status (*exchange)(struct cq_seat *),
                         struct cq_seat *seat) {
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    pthread_mutex_lock(&lock);
    if (!kept->is_known) {
        kept->seat = *seat;
        kept->status = exchange(&kept->seat);
        snprintf(kept->message, sizeof kept->message, "%s", cq_error());
        kept->is_known = true;
    }
    pthread_mutex_unlock(&lock);
    if (kept->status != CLIQ_OK)
        return CQ_FAIL(kept->status, "%s", kept->message);
    seat->id = kept->seat.id;
    seat->rank = kept->seat.rank;
    seat->size = kept->seat.size;
    return CLIQ_OK;
}
