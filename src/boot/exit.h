/* Lets peers tell a process that exits with status 0, but never freed its communicators, from one that
 * crashed. */
#pragma once

#include "boot/group.h"

void cq_exit_watch(struct cq_group *group);
void cq_exit_unwatch(struct cq_group *group);
/* Has `sign_off` called then too, in place of any earlier one. */
void cq_exit_sign_off(struct cq_group *group, void (*sign_off)(void *), void *context);
