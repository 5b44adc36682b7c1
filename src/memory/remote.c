#include "memory/remote.h"

#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <unistd.h>

#include "base/copy.h"
#include "boot/meet.h"

struct card {
    int64_t pid;
    uint64_t pid_namespace; /* 0 if the rank must not try */
    const struct cq_token *token;
};

/* A seccomp filter may kill for the call rather than refuse it, so under one it is never made. */
static struct card own_card(const struct cq_group *group) {
    struct stat space;
    const bool may_try = prctl(PR_GET_SECCOMP) == 0 && stat("/proc/self/ns/pid", &space) == 0;
    return (struct card){getpid(), may_try ? space.st_ino : 0, &group->seat.id.token};
}

cliq_status cq_remote_probe(struct cq_remote *remote, struct cq_group *group) {
    const struct card own = own_card(group);
    struct card cards[CQ_MAX_RANKS];
    CQ_TRY(cq_gather_small(group, &own, sizeof own, cards));
    bool works = own.pid_namespace != 0;
    for (int rank = 0; works && rank < group->size; rank++) {
        struct cq_token token;
        remote->pid[rank] = (pid_t)cards[rank].pid;
        works = cards[rank].pid_namespace == own.pid_namespace &&
                cq_remote_read(remote, rank, &token, (const char *)cards[rank].token, sizeof token) &&
                cq_tokens_equal(&token, own.token);
    }
    return cq_all_say(group, works, &remote->is_usable);
}

static bool read_whole(pid_t pid, void *to, const char *from, size_t bytes) {
    for (size_t done = 0; done < bytes;) {
        const struct iovec local = {(char *)to + done, bytes - done};
        const struct iovec theirs = {(char *)from + done, bytes - done};
        const ssize_t got = process_vm_readv(pid, &local, 1, &theirs, 1, 0);
        if (got <= 0)
            return false;
        done += (size_t)got;
    }
    return true;
}

/* Through a buffer that lies half a page from both ends, modulo a page. */
static __attribute__((noinline)) bool read_by_detour(pid_t pid, char *to, const char *from, size_t bytes) {
    enum { PAGE = 4096, PIECE = 4 * PAGE };
    char room[PIECE + PAGE];
    char *piece = room + ((uintptr_t)from + PAGE / 2 - (uintptr_t)room) % PAGE;
    for (size_t at = 0; at < bytes; at += PIECE) {
        const size_t some = cq_min(bytes - at, PIECE);
        if (!read_whole(pid, piece, from + at, some))
            return false;
        memcpy(to + at, piece, some);
    }
    return true;
}

bool cq_remote_read(const struct cq_remote *remote, int rank, void *to, const char *from, size_t bytes) {
    return cq_copy_would_stall(to, from) ? read_by_detour(remote->pid[rank], to, from, bytes)
                                         : read_whole(remote->pid[rank], to, from, bytes);
}
