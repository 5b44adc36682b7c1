/* Optional libraries, loaded at run time and never unloaded. */
#pragma once

#include "base/common.h"

struct cq_symbol {
    const char *name;
    size_t offset; /* of its function pointer in the caller's table */
};

/* Whether the program has already loaded the library. */
bool cq_library_is_loaded(const char *name);

/* Loads the library and fills `table`; a missing library or symbol is CLIQ_ERR_UNSUPPORTED. */
cliq_status cq_library_load(const char *name, const struct cq_symbol *symbols, size_t count, void *table);
