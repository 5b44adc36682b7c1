/* What this host offers to this process. */
#pragma once

#include "base/common.h"

size_t cq_page_bytes(void);
/* The size of the data cache of that level (1 to 3), or a typical size where the system does not say. */
size_t cq_cache_bytes(int level);
bool cq_processor_is_intel(void);
/* The processors' worth of time that the control group allows, rounded down; INT_MAX without a quota. */
int cq_cpu_quota(void);
/* The memory that can be had before the kernel starts to kill; SIZE_MAX if unknown. */
size_t cq_memory_available(void);
cliq_status cq_random_bytes(void *bytes, size_t count);
