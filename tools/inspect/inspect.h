/* The commands that look at this host and its jobs. */
#pragma once

#include "base/settings.h"
#include "command.h"

int status_command(int argc, char **argv);
int doctor_command(int argc, char **argv);

/* The text of a setting that is set, unless that is a secret. */
const char *shown_setting(enum cq_setting setting);

/* ---- The doctor's parts ---- */

void heading(const char *text);
CQ_PRINTF(2) void finding(const char *subject, const char *format, ...);
/* Follows a finding. */
CQ_PRINTF(1) void remedy(const char *format, ...);
/* Returns whether all that ought to work does. */
bool examine_gpus(void);
