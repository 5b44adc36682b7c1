/* NCCL's variables. The linker sends this library's calls of getenv here, cliq's among them, so that a
 * setting which is unset takes its value from NCCL's. The program's environment is never changed. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "common.h"

char *__real_getenv(const char *name);
char *__wrap_getenv(const char *name);

static char *unless_blank(char *text) {
    return text && text[strspn(text, " \t\r\n")] ? text : NULL;
}

enum debug_level debug_level(void) {
    const char *text = __real_getenv("NCCL_DEBUG");
    if (!text)
        return SILENT;
    if (strcasecmp(text, "INFO") == 0 || strcasecmp(text, "ABORT") == 0 || strcasecmp(text, "TRACE") == 0)
        return VERBOSE;
    return strcasecmp(text, "WARN") == 0      ? SHOWS_ERRORS
           : strcasecmp(text, "VERSION") == 0 ? SHOWS_VERSION
                                              : SILENT;
}

bool read_number(const char *name, long *value) {
    char *text = __real_getenv(name);
    char *end = text;
    const long number = text ? strtol(text, &end, 0) : 0;
    if (end == text || unless_blank(end))
        return false;
    *value = number;
    return true;
}

/* NCCL also takes hexadecimal, and -1 for its default. What is no number is left for cliq to refuse. */
static char *as_decimal(const char *name) {
    static _Thread_local char text[24];
    long value;
    if (!read_number(name, &value))
        return __real_getenv(name);
    snprintf(text, sizeof text, "%ld", value);
    return value < 0 ? NULL : text;
}

static char *as_links(const char *name) {
    long value;
    return read_number(name, &value) && value ? "shm,tcp" : NULL;
}

static char *as_verbosity(const char *name) {
    (void)name;
    return debug_level() == VERBOSE ? "on" : NULL;
}

char *__wrap_getenv(const char *name) {
    static const struct {
        const char *setting, *variable;
        char *(*read)(const char *variable);
    } sources[] = {
        {"CLIQ_INTERFACE", "NCCL_SOCKET_IFNAME", __real_getenv},
        {"CLIQ_RDMA_PORTS", "NCCL_IB_HCA", __real_getenv},
        {"CLIQ_RDMA_GID", "NCCL_IB_GID_INDEX", as_decimal},
        {"CLIQ_RDMA_LEVEL", "NCCL_IB_SL", as_decimal},
        {"CLIQ_RDMA_CLASS", "NCCL_IB_TC", as_decimal},
        {"CLIQ_LINKS", "NCCL_IB_DISABLE", as_links},
        {"CLIQ_VERBOSE", "NCCL_DEBUG", as_verbosity},
    };
    char *text = __real_getenv(name);
    for (size_t i = 0; !unless_blank(text) && i < sizeof sources / sizeof *sources; i++) {
        if (strcmp(name, sources[i].setting) == 0)
            return sources[i].read(sources[i].variable);
    }
    return text;
}
