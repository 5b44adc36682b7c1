/* The one thread that does the work of all of a process's streams, a step of each in turn. */
#pragma once

#include "core.h"

void start_engine(void);
void wake_engine(void);
/* For the engine alone: the next of the seeded numbers that vary the order of work. */
uint64_t draw_lot(void);
