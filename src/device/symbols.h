/* Makes a `struct functions`, and the list of symbols that fills it, from one list of names. A vendor's
 * header maps each name to its versioned symbol, so the pointer's type and the symbol always match. */
#pragma once

#include "base/library.h"

#define CQ_QUOTE(name) #name
#define CQ_FUNCTION_POINTER(name) __typeof__(name) *name; /* NOLINT(bugprone-macro-parentheses) */
#define CQ_FUNCTION_SYMBOL(name) {CQ_QUOTE(name), offsetof(struct functions, name)},
