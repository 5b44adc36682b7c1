/* Copies one output stream of one rank, a line at a time, with the rank in front. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

struct relay {
    int from; /* a non-blocking pipe, or -1 once it has ended */
    int to;
    int rank;
    size_t length;
    char pending[16384]; /* a longer line is split */
};

/* Reads once; returns whether that gave anything. */
bool relay_pump(struct relay *relay);
/* Passes on what is left, and closes the pipe. */
void relay_finish(struct relay *relay);
