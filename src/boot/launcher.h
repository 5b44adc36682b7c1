/* Finding one's place in the job that started this process. */
#pragma once

#include "boot/star.h"

/* Fills the seat's id, rank and size, given its settings and timeout. Without a launcher the job has one
 * rank. */
cliq_status cq_launcher_find_seat(struct cq_seat *seat);

/* This process's place among the job's ranks on this host; 0 without a launcher. */
int cq_launcher_local_rank(void);

/* Whether the launcher leaves ranks time to end by themselves after cq_launcher_end_job. */
bool cq_launcher_gives_grace(void);
/* Asks the launcher, or without one the parent process, to end the job. */
cliq_status cq_launcher_end_job(int code, const char *message);
