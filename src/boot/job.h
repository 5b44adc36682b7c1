/* What ranks and `cliq run` tell each other. */
#pragma once

#include "base/settings.h"
#include "boot/id.h"

/* A process's place under `cliq run`; `rank` is -1 if it has none. */
struct cq_job_rank {
    unsigned char job_name[16];
    int32_t rank;
};

enum cq_notice_kind {
    /* Others found that rank gone. They may well exit before the kernel has finished with it. */
    CQ_WENT_FIRST = 1,
    /* That rank wants the whole job ended, with the notice's code. */
    CQ_ABORTED_JOB = 2,
};

struct cq_notice {
    struct cq_token token;
    uint32_t kind;
    int32_t rank;
    int32_t code;
};

/* Where the launcher takes notices. */
struct cq_socket_name cq_job_desk(const struct cq_id *job);
/* The launcher listens here once that rank has ended, so that ranks in set-up stop waiting for it. */
struct cq_socket_name cq_job_tombstone(const struct cq_id *job, int rank);

/* An abort's code as an exit status, which must not read as success. */
static inline int cq_job_exit_status(int code) {
    return code & 0xff ? code & 0xff : 1;
}

/* False unless this process runs under `cliq run`. */
bool cq_job_id(struct cq_id *job);
struct cq_job_rank cq_job_own_rank(const struct cq_settings *settings);
/* Returns whether the notice, which is about `subject`, reached a launcher. Never waits. */
bool cq_job_notify(enum cq_notice_kind kind, const struct cq_job_rank *subject, int code);
