#include "base/settings.h"

#include <inttypes.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/parse.h"

const struct cq_setting_rule cq_setting_rules[CQ_SETTING_COUNT] = {
    [CQ_SET_TIMEOUT] = {"CLIQ_TIMEOUT", "600s", .form = CQ_SPAN,
                        .help = "How long a collective or a send waits for its peers; 0 for no limit"},
    [CQ_SET_VERBOSE] = {"CLIQ_VERBOSE", "off", .form = CQ_SWITCH,
                        .help = "Print what each communicator chose, and why, to standard error"},
    [CQ_SET_TRACE] = {"CLIQ_TRACE", .form = CQ_TEXT,
                      .help = "Where to write a timeline of calls, which Perfetto opens"},
    [CQ_SET_LINKS] = {"CLIQ_LINKS", "shm,tcp,verbs", "shm,tcp,verbs", .form = CQ_CHOICES, .must_agree = true,
                      .help = "The links that ranks may use"},
    [CQ_SET_INTERFACE] =
        {"CLIQ_INTERFACE", .form = CQ_TEXT,
         .help = "The network interfaces for TCP; by default, the one that reaches the first host"},
    [CQ_SET_TOKEN] = {"CLIQ_TOKEN", .form = CQ_TEXT,
                      .help = "A secret for a job on several hosts, where its launcher cannot share one"},
    [CQ_SET_RDMA_PORTS] = {"CLIQ_RDMA_PORTS", .form = CQ_TEXT,
                           .help = "The RDMA ports to use, such as mlx5_0:1,mlx5_1; by default, the nearest"},
    [CQ_SET_RDMA_GID] = {"CLIQ_RDMA_GID", .most = 255, .form = CQ_NUMBER,
                         .help = "The GID index; by default, that of a routable RoCE v2 address"},
    [CQ_SET_RDMA_LEVEL] = {"CLIQ_RDMA_LEVEL", "0", .most = 15, .form = CQ_NUMBER,
                           .help = "The service level"},
    [CQ_SET_RDMA_CLASS] = {"CLIQ_RDMA_CLASS", "0", .most = 255, .form = CQ_NUMBER,
                           .help = "The traffic class"},
    [CQ_SET_RDMA_DEPTH] = {"CLIQ_RDMA_DEPTH", "256", .least = 8, .most = 16384, .form = CQ_NUMBER,
                           .help = "The work requests that a queue pair can have in flight"},
    [CQ_SET_GPU_STAGING] =
        {"CLIQ_GPU_STAGING", "auto", "auto,always,host", .form = CQ_CHOICE, .must_agree = true,
         .help = "When device buffers are copied instead of being mapped by peers, and where to"},
    [CQ_SET_MULTICAST] =
        {"CLIQ_MULTICAST", "on", "off,on,reduce", .form = CQ_CHOICE, .must_agree = true,
         .help = "Whether windows get NVLS multicast, and whether the switch may add, in its own order"},
    [CQ_SET_SPIN] = {"CLIQ_SPIN", "1ms", .form = CQ_SPAN,
                     .help = "How long a wait keeps its processor before it sleeps"},
    [CQ_SET_SIMD] = {"CLIQ_SIMD", "auto", "auto,portable,avx2,avx512,neon", .form = CQ_CHOICE,
                     .help = "The instructions that host reductions use; all give the same bits"},
    [CQ_SET_CHUNK] = {"CLIQ_CHUNK", .least = 4 * CQ_KIB, .most = 2 * CQ_MIB, .form = CQ_BYTES,
                      .must_agree = true,
                      .help = "Bytes that a rank stages in one step; by default, from the cache sizes"},
    [CQ_SET_GPU_ONE_SHOT] = {"CLIQ_GPU_ONE_SHOT", .most = 256 * CQ_KIB, .form = CQ_BYTES, .must_agree = true,
                             .help = "The largest message for the one-shot kernel; by default, from the "
                                     "number of ranks"},
    [CQ_SET_GPU_BLOCKS] = {"CLIQ_GPU_BLOCKS", .least = 1, .most = 512, .form = CQ_NUMBER, .must_agree = true,
                           .help = "The most blocks of a kernel; by default, from the GPU's architecture"},
    [CQ_SET_RANK] = {"CLIQ_RANK", .most = INT32_MAX, .form = CQ_NUMBER,
                     .help = "Set by `cliq run`: this process's rank"},
    [CQ_SET_SIZE] = {"CLIQ_SIZE", .least = 1, .most = INT32_MAX, .form = CQ_NUMBER,
                     .help = "Set by `cliq run`: the number of ranks"},
    [CQ_SET_JOB] = {"CLIQ_JOB", .form = CQ_TEXT,
                    .help = "Set by `cliq run`: the job's name and secret token"},
};

static bool parse_value(const struct cq_setting_rule *rule, const char *text, uint64_t *value) {
    switch (rule->form) {
    case CQ_NUMBER: return cq_parse_number(text, value);
    case CQ_BYTES: return cq_parse_bytes(text, value);
    case CQ_SPAN: return cq_parse_span(text, value);
    case CQ_SWITCH: return cq_parse_switch(text, value);
    case CQ_CHOICE: return cq_parse_choice(text, rule->choices, value);
    case CQ_CHOICES: return cq_parse_choices(text, rule->choices, value);
    case CQ_TEXT: *value = 1; return true;
    }
    return false;
}

static struct cq_phrase expected_form(const struct cq_setting_rule *rule) {
    switch (rule->form) {
    case CQ_NUMBER: return cq_phrase("a whole number from %" PRIu64 " to %" PRIu64, rule->least, rule->most);
    case CQ_BYTES:
        return cq_phrase("a size from %" PRIu64 "K to %" PRIu64 "K", rule->least / CQ_KIB,
                         rule->most / CQ_KIB);
    case CQ_SPAN: return cq_phrase("a time such as 30, 30s, 250ms or 10min");
    case CQ_SWITCH: return cq_phrase("on or off");
    case CQ_CHOICE: return cq_phrase("one of %s", rule->choices);
    default: return cq_phrase("a list from %s", rule->choices);
    }
}

static void warn_if_unknown(const char *name, size_t length) {
    const char *nearest = NULL;
    size_t least = SIZE_MAX;
    for (int i = 0; i < CQ_SETTING_COUNT; i++) {
        const char *known = cq_setting_rules[i].name;
        if (strlen(known) == length && strncmp(name, known, length) == 0)
            return;
        size_t distance = cq_edit_distance(name, length, known);
        if (distance < least) {
            least = distance;
            nearest = known;
        }
    }
    fprintf(stderr, "cliq: warning: %.*s is not a setting; the nearest is %s\n", (int)length, name, nearest);
}

static void warn_of_unknown_names(void) {
    for (char **entry = environ; entry && *entry; entry++) {
        if (strncmp(*entry, "CLIQ_", strlen("CLIQ_")) == 0)
            warn_if_unknown(*entry, strcspn(*entry, "="));
    }
}

const char *cq_setting_text(enum cq_setting setting) {
    const char *text = getenv(cq_setting_rules[setting].name);
    return cq_is_blank(text) ? NULL : text;
}

cliq_status cq_settings_read(struct cq_settings *settings) {
    static pthread_once_t warned = PTHREAD_ONCE_INIT;
    pthread_once(&warned, warn_of_unknown_names);

    cliq_status status = CLIQ_OK;
    for (int i = 0; i < CQ_SETTING_COUNT; i++) {
        const struct cq_setting_rule *rule = &cq_setting_rules[i];
        settings->value[i] = CQ_UNSET;
        if (rule->fallback)
            parse_value(rule, rule->fallback, &settings->value[i]);

        const char *text = cq_setting_text((enum cq_setting)i);
        uint64_t value;
        if (!text)
            continue;
        if (parse_value(rule, text, &value) && value >= rule->least && (!rule->most || value <= rule->most))
            settings->value[i] = value;
        else if (status == CLIQ_OK)
            status = CQ_FAIL(CLIQ_ERR_ARGUMENT, "%s is \"%.*s\"; it must be %s", rule->name,
                             (int)cq_min(strcspn(text, "\r\n"), 80), text, expected_form(rule).text);
    }
    return status;
}

static struct cq_phrase value_phrase(uint64_t value) {
    return value == CQ_UNSET ? cq_phrase("unset") : cq_phrase("%" PRIu64, value);
}

cliq_status cq_settings_compare(const struct cq_settings *a, int a_rank, const struct cq_settings *b,
                                int b_rank) {
    for (int i = 0; i < CQ_SETTING_COUNT; i++) {
        if (cq_setting_rules[i].must_agree && a->value[i] != b->value[i])
            return CQ_FAIL(CLIQ_ERR_MISMATCH,
                           "%s is %s on rank %d but %s on rank %d; give all ranks the same",
                           cq_setting_rules[i].name, value_phrase(a->value[i]).text, a_rank,
                           value_phrase(b->value[i]).text, b_rank);
    }
    return CLIQ_OK;
}
