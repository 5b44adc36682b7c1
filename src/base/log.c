#include "base/log.h"

#include <stdarg.h>
#include <stdio.h>

void cq_log(const struct cq_settings *settings, int rank, const char *format, ...) {
    if (!settings->value[CQ_SET_VERBOSE])
        return;
    char line[CQ_MESSAGE_MAX];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(line, sizeof line, format, arguments);
    va_end(arguments);
    fprintf(stderr, "cliq: rank %d: %s\n", rank, line); /* one write, so that ranks' lines do not mix */
}
