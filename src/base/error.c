#include "base/error.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/resource.h>

static _Thread_local char message[CQ_MESSAGE_MAX];

const char *cq_error(void) {
    return message;
}

void cq_error_set(const char *format, ...) {
    char fresh[sizeof message];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(fresh, sizeof fresh, format, arguments);
    va_end(arguments);
    memcpy(message, fresh, strlen(fresh) + 1);
}

bool cq_errno_is_limit(int error) {
    return error == EMFILE || error == ENFILE || error == ETOOMANYREFS || error == EAGAIN || error == EFBIG;
}

bool cq_errno_is_memory(int error) {
    return error == ENOMEM || error == ENOSPC || error == ENOBUFS;
}

void cq_error_set_system(int error, const char *doing) {
    struct rlimit limit;
    if ((error == EMFILE || error == ETOOMANYREFS) && getrlimit(RLIMIT_NOFILE, &limit) == 0) {
        cq_error_set("cannot %s: the limit of %llu open files is reached; raise it with `ulimit -n`", doing,
                     (unsigned long long)limit.rlim_cur);
        return;
    }
    errno = error;
    cq_error_set("cannot %s: %m", doing);
}

struct cq_phrase cq_phrase(const char *format, ...) {
    struct cq_phrase phrase;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(phrase.text, sizeof phrase.text, format, arguments);
    va_end(arguments);
    return phrase;
}

struct cq_phrase cq_ranks_phrase(cq_ranks ranks) {
    return cq_named_ranks_phrase(ranks, NULL);
}

struct cq_phrase cq_named_ranks_phrase(cq_ranks ranks, const int *names) {
    enum { MOST_NAMED = 8 };
    struct cq_phrase phrase = {""};
    for (int named = 0; ranks; named++) {
        if (named == MOST_NAMED)
            return cq_phrase("%s and %d more", phrase.text, __builtin_popcountll(ranks));
        int rank = cq_lowest_rank(ranks);
        ranks &= ranks - 1;
        const char *joint = ranks ? ", " : " and ";
        phrase = cq_phrase("%s%srank %d", phrase.text, named ? joint : "", names ? names[rank] : rank);
    }
    return phrase;
}
