/* The few parts of the PMIx standard's binary interface that cliq uses, so that building needs no header. */
#pragma once

#include "base/common.h"

enum { CQ_PMIX_SUCCESS = 0, CQ_PMIX_GLOBAL = 3 };
enum { CQ_PMIX_BOOL = 1, CQ_PMIX_STRING = 3, CQ_PMIX_UINT32 = 14 };
#define CQ_PMIX_WHOLE_JOB (UINT32_MAX - 1)

struct cq_pmix_proc {
    char job[256];
    uint32_t rank;
};

struct cq_pmix_value {
    uint16_t type;
    union {
        bool flag;
        char *string;
        uint32_t uint32;
        void *largest[3];
    } data;
};

struct cq_pmix_info {
    char key[512];
    uint32_t flags;
    struct cq_pmix_value value;
};

struct cq_pmix_calls {
    int (*Init)(struct cq_pmix_proc *self, struct cq_pmix_info *info, size_t infos);
    int (*Finalize)(const struct cq_pmix_info *info, size_t infos);
    int (*Abort)(int status, const char *message, struct cq_pmix_proc *procs, size_t count);
    int (*Put)(uint8_t scope, const char *key, struct cq_pmix_value *value);
    int (*Commit)(void);
    int (*Fence)(const struct cq_pmix_proc *procs, size_t count, const struct cq_pmix_info *info,
                 size_t infos);
    int (*Get)(const struct cq_pmix_proc *proc, const char *key, const struct cq_pmix_info *info,
               size_t infos, struct cq_pmix_value **value);
    const char *(*Error_string)(int status);
};
