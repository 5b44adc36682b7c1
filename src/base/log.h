/* What CLIQ_VERBOSE prints. */
#pragma once

#include "base/settings.h"

CQ_PRINTF(3) void cq_log(const struct cq_settings *settings, int rank, const char *format, ...);
