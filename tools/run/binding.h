#pragma once

#include <sched.h>
#include <stdbool.h>

/* Deals this process's cores out to the ranks in equal runs, or failing that its hardware threads. Returns
 * false if there are too few of either. */
bool deal_processors(int ranks, cpu_set_t *sets);
