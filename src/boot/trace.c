#include "boot/trace.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/thread.h"

/* What a killed rank can lose. */
#define FLUSH_PERIOD (100 * CQ_MILLISECOND)
/* A rank may be stopped while it has the file; the others then go on without it. */
#define LONGEST_TURN (2 * CQ_SECOND)

enum { MOST_EVENTS = 2048, LONGEST_LINE = 400 };
/* Bytes of the file that serve as locks. */
enum { IN_USE, BEING_WRITTEN };

static const char ending[] = "\n]\n";

struct event {
    struct cq_traced what;
    uint64_t time;
    pid_t thread;
};

struct cq_trace {
    int fd, rank;
    uint32_t communicator;
    pthread_t flusher;
    pthread_mutex_t lock;
    pthread_cond_t closing;
    bool is_closed, was_shut_out;
    size_t events, length;
    struct event event[MOST_EVENTS];
    char text[(MOST_EVENTS + 2) * LONGEST_LINE];
};

static bool lock_byte(int fd, int byte, short type) {
    return fcntl(fd, F_OFD_SETLK, &(struct flock){type, SEEK_SET, byte, 1}) == 0;
}

static bool take_turn(struct cq_trace *trace) {
    const uint64_t deadline = cq_deadline(trace->was_shut_out ? 0 : LONGEST_TURN);
    while ((trace->was_shut_out = !lock_byte(trace->fd, BEING_WRITTEN, F_WRLCK)) && cq_now() < deadline)
        cq_nap(200 * CQ_MICROSECOND);
    return !trace->was_shut_out;
}

/* The text replaces the file's ending, or starts the file. What does not fit the disk or the limit is lost.
 */
static void append_text(struct cq_trace *trace) {
    struct stat file;
    struct rlimit limit;
    const size_t ending_bytes = strlen(ending);
    if (fstat(trace->fd, &file) != 0 || getrlimit(RLIMIT_FSIZE, &limit) != 0)
        return;
    const off_t at = file.st_size > (off_t)ending_bytes ? file.st_size - (off_t)ending_bytes : 0;
    const size_t bytes = trace->length + ending_bytes;
    trace->text[0] = at ? ',' : '[';
    memcpy(trace->text + trace->length, ending, sizeof ending);
    if ((rlim_t)at + bytes <= limit.rlim_cur && pwrite(trace->fd, trace->text, bytes, at) != (ssize_t)bytes &&
        ftruncate(trace->fd, at) == 0 && at)
        (void)!pwrite(trace->fd, ending, ending_bytes, at);
}

static struct cq_phrase access_phrase(uint64_t access) {
    static const char *const openings[] = {"put(to",           "get(from",     "fetch_add(at",
                                           "fetch_replace(at", "flush(to",     "wait_signal(from",
                                           "put_signal(to",    "put_notice(to"};
    const int peer = (int32_t)access;
    return cq_phrase("%s %s)", openings[access >> 32],
                     peer < 0 ? "all ranks" : cq_phrase("rank %d", peer).text);
}

static struct cq_phrase name_of(const struct cq_traced *what) {
    switch (what->kind) {
    case CQ_TRACED_COLLECTIVE: return cq_signature_phrase(what->call);
    case CQ_TRACED_QUEUEING: return cq_phrase("queue %s", cq_signature_phrase(what->call).text);
    case CQ_TRACED_ACCESS:
    case CQ_TRACED_POSTED_ACCESS: return access_phrase(what->call.what);
    case CQ_TRACED_SHRINK: return cq_phrase("comm_shrink");
    default: return cq_message_phrase(what->call.what);
    }
}

static struct cq_phrase details_of(const struct cq_trace *trace, const struct cq_traced *what) {
    const bool is_message = what->kind >= CQ_TRACED_MESSAGE && what->kind <= CQ_TRACED_POSTED_ACCESS;
    if (what->kind == CQ_TRACED_END)
        return cq_phrase("\"status\":\"%s\"", cliq_status_name((cliq_status)what->number));
    return cq_phrase("\"communicator\":\"%08" PRIx32 "\",\"rank\":%d,\"%s\":%" PRIu64, trace->communicator,
                     trace->rank, is_message ? "bytes" : "sequence",
                     is_message ? what->call.count : what->number);
}

/* Under the lock. */
static void flush(struct cq_trace *trace) {
    const pid_t pid = getpid();
    for (const struct event *event = trace->event; event < trace->event + trace->events; event++) {
        const struct cq_traced *what = &event->what;
        const bool ends = what->kind == CQ_TRACED_END;
        const bool is_mark = what->kind == CQ_TRACED_POSTING || what->kind == CQ_TRACED_POSTED_ACCESS;
        trace->length += (size_t)snprintf(
            trace->text + trace->length, LONGEST_LINE,
            ",\n{\"ph\":\"%c\",%s\"pid\":%d,\"tid\":%d,\"ts\":%" PRIu64 ".%03" PRIu64 ",\"args\":{%.100s}}",
            ends      ? 'E'
            : is_mark ? 'i'
                      : 'B',
            ends ? "" : cq_phrase("\"name\":\"%.150s\",", name_of(what).text).text, pid, event->thread,
            event->time / CQ_MICROSECOND, event->time % CQ_MICROSECOND, details_of(trace, what).text);
    }
    if (trace->length && take_turn(trace)) {
        append_text(trace);
        lock_byte(trace->fd, BEING_WRITTEN, F_UNLCK);
    }
    trace->events = trace->length = 0;
}

static void *flush_now_and_then(void *argument) {
    struct cq_trace *trace = argument;
    pthread_mutex_lock(&trace->lock);
    while (!trace->is_closed) {
        const struct timespec until = cq_timespec(cq_deadline(FLUSH_PERIOD));
        pthread_cond_clockwait(&trace->closing, &trace->lock, CLOCK_MONOTONIC, &until);
        flush(trace);
    }
    pthread_mutex_unlock(&trace->lock);
    return NULL;
}

/* The time of day, which hosts share. It counts from a recent second, so that a double holds the nanoseconds.
 */
static uint64_t time_stamp(void) {
    static _Atomic uint64_t lead;
    if (!CQ_PEEK(lead)) {
        struct timespec day;
        clock_gettime(CLOCK_REALTIME, &day);
        const uint64_t recent = (uint64_t)day.tv_sec % (1 << 21) * CQ_SECOND + (uint64_t)day.tv_nsec;
        atomic_compare_exchange_strong(&lead, &(uint64_t){0}, recent - cq_now());
    }
    return cq_now() + CQ_PEEK(lead);
}

void cq_trace_record(struct cq_trace *trace, enum cq_traced_kind kind, struct cq_signature call,
                     uint64_t number) {
    const struct event event = {{kind, call, number}, time_stamp(), gettid()};
    pthread_mutex_lock(&trace->lock);
    if (trace->events == MOST_EVENTS)
        flush(trace);
    trace->event[trace->events++] = event;
    pthread_mutex_unlock(&trace->lock);
}

/* A process's first communicator names it, and empties the file unless another process is using that. */
static cliq_status open_file(struct cq_trace *trace, const char *path) {
    static _Atomic pid_t introduced;
    struct stat file;
    if ((trace->fd = open(path, O_RDWR | O_CREAT | O_CLOEXEC | O_NONBLOCK, 0666)) < 0)
        return cq_fail_system(errno, cq_phrase("open \"%.150s\", which CLIQ_TRACE names", path).text);
    if (fstat(trace->fd, &file) != 0 || !S_ISREG(file.st_mode))
        return CQ_FAIL(CLIQ_ERR_ARGUMENT, "CLIQ_TRACE is \"%.150s\"; it must name a plain file", path);
    cq_keep_from_children(trace->fd);
    const bool is_first = atomic_exchange(&introduced, getpid()) != getpid();
    if (!take_turn(trace))
        return CQ_FAIL(CLIQ_ERR_SYSTEM, "cannot lock \"%.150s\", which CLIQ_TRACE names", path);
    if (is_first && lock_byte(trace->fd, IN_USE, F_WRLCK))
        (void)!ftruncate(trace->fd, 0);
    lock_byte(trace->fd, IN_USE, F_RDLCK);
    lock_byte(trace->fd, BEING_WRITTEN, F_UNLCK);
    if (is_first)
        trace->length = (size_t)snprintf(
            trace->text, LONGEST_LINE,
            ",\n{\"ph\":\"M\",\"name\":\"process_name\",\"pid\":%d,\"args\":{\"name\":\"rank %d\"}}",
            getpid(), trace->rank);
    return CLIQ_OK;
}

cliq_status cq_trace_open(const struct cq_seat *seat, struct cq_trace **result) {
    const char *path = seat->settings.value[CQ_SET_TRACE] != CQ_UNSET ? cq_setting_text(CQ_SET_TRACE) : NULL;
    if (!path)
        return CLIQ_OK;
    struct cq_trace *trace = calloc(1, sizeof *trace);
    if (!trace)
        return cq_fail_memory("a trace");
    trace->rank = seat->names ? seat->names[seat->rank] : seat->rank;
    memcpy(&trace->communicator, seat->id.name, sizeof trace->communicator);
    pthread_mutex_init(&trace->lock, NULL);
    pthread_cond_init(&trace->closing, NULL);
    cliq_status status = open_file(trace, path);
    if (status == CLIQ_OK)
        status = cq_thread_start("cliq-trace", flush_now_and_then, trace, &trace->flusher);
    if (status == CLIQ_OK) {
        *result = trace;
    } else {
        cq_close(&trace->fd);
        free(trace);
    }
    return status;
}

void cq_trace_flush(struct cq_trace *trace) {
    if (!trace)
        return;
    pthread_mutex_lock(&trace->lock);
    flush(trace);
    pthread_mutex_unlock(&trace->lock);
}

void cq_trace_close(struct cq_trace *trace) {
    if (!trace)
        return;
    pthread_mutex_lock(&trace->lock);
    flush(trace);
    trace->is_closed = true;
    pthread_cond_signal(&trace->closing);
    pthread_mutex_unlock(&trace->lock);
    pthread_join(trace->flusher, NULL);
    cq_close(&trace->fd);
    free(trace);
}
