/* Targets for libFuzzer: all that takes bytes from a socket, an id or a setting. An input's first byte
 * chooses one. Each gives the right token, since a wrong one ends the parsing at once. Those for static
 * functions include their source file, and sockets stay within the process. */
#pragma once

#include <stdlib.h>
#include <string.h>

#include "boot/socket.h"

struct input {
    const uint8_t *bytes;
    size_t left;
};

/* Zeros stand for what the input lacks. */
void take(struct input *input, void *to, size_t bytes);
/* Makes a pair of sockets. The first has the bytes to read, and then the end of the stream. */
void make_pair(int type, const void *bytes, size_t count, int pair[2]);
void close_pair(int pair[2]);

#define MUST(condition) ((condition) ? (void)0 : abort())

typedef void target(struct input input);
target fuzz_settings, fuzz_ids, fuzz_desk, fuzz_star, fuzz_pmi, fuzz_port, fuzz_bulletins, fuzz_wire,
    fuzz_mailbox, fuzz_notices, fuzz_visit, fuzz_inquest, fuzz_srun, fuzz_segments;
