/* What all parts of the drop-in share. Inside it, errors are cliq's: a status, and the thread's last error.
 */
#pragma once

#include <cliq.h>

#include "abi_types.h"

#include "abi_calls.h"

#define REPORTED_VERSION 23207
enum { MESSAGE_BYTES = 1024 };

/* Gives a call the second name that profilers use. */
#define PROFILED(name) extern __typeof__(name) p##name __attribute__((alias(#name)))

#define TRY(call)                                                                                            \
    do {                                                                                                     \
        const cliq_status tried = (call);                                                                    \
        if (tried != CLIQ_OK)                                                                                \
            return tried;                                                                                    \
    } while (0)

#define FAIL(status, ...) (explain(__VA_ARGS__), (cliq_status)(status))

#define REQUIRE(condition, ...)                                                                              \
    do {                                                                                                     \
        if (!(condition))                                                                                    \
            return FAIL(CLIQ_ERR_ARGUMENT, __VA_ARGS__);                                                     \
    } while (0)

/* What an exported call returns. */
#define RESULT(status) conclude(__func__, status)

/* ---- errors.c ---- */

/* An error that is reported later, or by another thread. */
struct outcome {
    cliq_status status;
    char message[MESSAGE_BYTES];
};

__attribute__((format(printf, 1, 2))) void explain(const char *format, ...);
/* Keeps the first error, with the thread's message. */
void note(struct outcome *outcome, cliq_status status);
cliq_status recall(const struct outcome *outcome);
/* Makes an error the process's last, under the call's name. */
ncclResult_t publish(const char *call, cliq_status status, bool may_print);
/* Copies as much of a struct that grows as both sides know, over the defaults in `known`. */
cliq_status read_versioned(const char *name, const void *given, void *known, size_t known_size);

/* ---- groups.c ---- */

/* As publish; an error also spoils the thread's open group. */
ncclResult_t conclude(const char *call, cliq_status status);

/* ---- environment.c ---- */

enum debug_level { SILENT, SHOWS_VERSION, SHOWS_ERRORS, VERBOSE };
enum debug_level debug_level(void);
/* Leaves `*value` alone unless the variable holds a whole number. */
bool read_number(const char *name, long *value);

/* ---- memory.c ---- */

/* As cudaGetDevice: 0 if the thread has no context. */
cliq_status current_ordinal(int *ordinal);

/* ---- operations.c ---- */

cliq_status translate_type(ncclDataType_t given, cliq_type *type);
cliq_op translate_op(ncclRedOp_t op);
