/* Ending the whole job after an abort. */
#pragma once

#include "boot/group.h"

/* Follows the fault that tells the other ranks why. Takes a few seconds at most. */
cliq_status cq_end_job(const struct cq_group *group, int code);
