/* What the parts of the `cliq` command share. */
#pragma once

#include <getopt.h>
#include <stdnoreturn.h>

#include "base/common.h"

enum { EXIT_USAGE = 2 };

/* Each takes the arguments from its own name on, and returns the exit status. */
int run_command(int argc, char **argv);
int bench_command(int argc, char **argv);

/* Prints "cliq COMMAND: ..." to standard error. */
CQ_PRINTF(1) void complain(const char *format, ...);
CQ_PRINTF(2) noreturn void quit(int status, const char *format, ...);

/* getopt_long, stopping at the first operand. Handles --help, and ends the program at a bad option. */
int next_option(int argc, char **argv, const char *letters, const struct option *options, const char *usage);
/* These end the program at a bad value. */
int number_option(const char *name, const char *text, int least, int most);
uint64_t span_option(const char *name, const char *text);
