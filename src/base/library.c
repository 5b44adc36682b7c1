#include "base/library.h"

#include <dlfcn.h>
#include <string.h>

#include "base/error.h"

bool cq_library_is_loaded(const char *name) {
    void *library = dlopen(name, RTLD_LAZY | RTLD_NOLOAD);
    if (library)
        dlclose(library);
    return library != NULL;
}

cliq_status cq_library_load(const char *name, const struct cq_symbol *symbols, size_t count, void *table) {
    void *library = dlopen(name, RTLD_NOW | RTLD_LOCAL);
    if (!library)
        return CQ_FAIL(CLIQ_ERR_UNSUPPORTED, "cannot load %s", dlerror());
    for (size_t i = 0; i < count; i++) {
        void *address = dlsym(library, symbols[i].name);
        if (!address)
            return CQ_FAIL(CLIQ_ERR_UNSUPPORTED, "%s lacks %s; install a newer one", name, symbols[i].name);
        memcpy((char *)table + symbols[i].offset, &address, sizeof address);
    }
    return CLIQ_OK;
}
