/* Finding one's place in the job that started this process. */
#pragma once

#include "boot/star.h"

/* Fills the seat's id, rank and size, given its settings. Without a launcher the job has one rank. */
cliq_status cq_launcher_find_seat(struct cq_seat *seat);
