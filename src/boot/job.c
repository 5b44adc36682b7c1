#include "boot/job.h"

#include <string.h>

struct cq_socket_name cq_job_desk(const struct cq_id *job) {
    return cq_socket_name(job->name, "desk");
}

struct cq_socket_name cq_job_tombstone(const struct cq_id *job, int rank) {
    return cq_socket_name(job->name, cq_phrase("ended-%d", rank).text);
}

bool cq_job_id(struct cq_id *job) {
    const char *text = cq_setting_text(CQ_SET_JOB);
    return text && cq_id_from_text(text, job);
}

struct cq_job_rank cq_job_own_rank(const struct cq_settings *settings) {
    struct cq_job_rank own = {.rank = -1};
    struct cq_id job;
    if (cq_job_id(&job) && settings->value[CQ_SET_RANK] != CQ_UNSET) {
        memcpy(own.job_name, job.name, sizeof own.job_name);
        own.rank = (int32_t)settings->value[CQ_SET_RANK];
    }
    return own;
}

bool cq_job_notify(enum cq_notice_kind kind, const struct cq_job_rank *subject, int code) {
    struct cq_id job;
    if (!cq_job_id(&job) || memcmp(job.name, subject->job_name, sizeof job.name) != 0)
        return false;
    const struct cq_socket_name desk = cq_job_desk(&job);
    struct cq_notice notice = {job.token, kind, subject->rank, code};
    int connection;
    if (cq_socket_connect(&desk, &connection) != CLIQ_OK)
        return false;
    const cliq_status status =
        cq_socket_send(connection, &(struct iovec){&notice, sizeof notice}, 1, CQ_NO_FD);
    cq_close(&connection);
    return status == CLIQ_OK;
}
