/* Test cases. Each runs in a process group of its own, under a time limit, so it may crash, hang, fork and
 * change its environment. `program NAME...` runs only the cases whose names contain one of the words. */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <stdnoreturn.h>
#include <string.h>

#include "cliq.h"

#define COUNT_OF(array) (sizeof(array) / sizeof((array)[0]))
#define KIB ((size_t)1024)
#define MIB (KIB * KIB)

enum { EXIT_SKIPPED = 77 };

void register_case(const char *name, void (*run)(void));

#define TEST(name)                                                                                           \
    static void name(void);                                                                                  \
    __attribute__((constructor)) static void register_##name(void) {                                         \
        register_case(#name, name);                                                                          \
    }                                                                                                        \
    static void name(void)

__attribute__((format(printf, 3, 4))) noreturn void fail_at(const char *file, int line, const char *format,
                                                            ...);
/* Under CI=true, only a case that needs a GPU may skip. */
noreturn void skip(const char *reason);
noreturn void skip_for_gpu(const char *reason);

#define CHECK_THAT(condition, ...) ((condition) ? (void)0 : fail_at(__FILE__, __LINE__, __VA_ARGS__))
#define CHECK(condition) CHECK_THAT(condition, "%s", #condition)

/* Checks a call's status, and that cliq_last_error() contains each of the strings that follow. */
#define EXPECT(call, ...) EXPECT_WORDS(call, __VA_ARGS__, NULL)
#define EXPECT_WORDS(call, status, ...)                                                                      \
    expect_at(__FILE__, __LINE__, #call, call, status, (const char *const[]){__VA_ARGS__})
#define OK(call) EXPECT(call, CLIQ_OK)
#define REFUSED(call, ...) EXPECT(call, CLIQ_ERR_ARGUMENT, __VA_ARGS__)
void expect_at(const char *file, int line, const char *text, cliq_status got, cliq_status wanted,
               const char *const *words);

/* Zeroed; fails the test instead of returning NULL. */
void *allocate(size_t bytes);
/* Zeroed memory that processes forked afterwards share. */
void *allocate_shared(size_t bytes);

/* Whether the suite's ranks talk over a network, which adds in an order of its own. */
bool uses_network(void);

/* A number of rounds or ranks, or a smaller one on an emulated processor. */
int unless_emulated(int usual, int emulated);

double seconds_now(void);
double processor_seconds(void);
void sleep_for(double seconds);

/* A seeded generator: ranks with the same state draw the same numbers. */
uint64_t random_next(uint64_t *state);
size_t random_below(uint64_t *state, size_t bound);
/* From 0 to `most`, with small and large sizes equally likely by order of magnitude. */
size_t random_size(uint64_t *state, size_t most);

/* For the calling thread, and those that it starts. */
void keep_to_one_processor(void);

int count_entries(const char *folder);
/* The bytes of this process's mappings whose line in /proc/self/maps contains `word`. */
size_t mapped_bytes(const char *word);
