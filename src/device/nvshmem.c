#include "device/nvshmem.h"

#include <stdlib.h>

#include "base/error.h"
#include "base/library.h"

#define VERSION_OF(type) (1 << 16 | (int)sizeof(type))

/* nvshmemx_init_attr_t and the two structs within it. */
struct id_arguments {
    int version;
    struct cq_nvshmem_id *id;
    int pe, pe_count;
};

struct arguments {
    int version;
    struct id_arguments by_id;
    char padding[96];
};

struct attributes {
    int version;
    void *mpi_comm;
    struct arguments arguments;
};
_Static_assert(sizeof(struct attributes) == 144, "the size is part of the version");

enum { START_BY_ID = 1 << 3 };

cliq_status cq_nvshmem_load(struct cq_nvshmem *nvshmem) {
    static const struct cq_symbol symbols[] = {
        {"nvshmemx_init_status", offsetof(struct cq_nvshmem, state)},
        {"nvshmemx_get_uniqueid", offsetof(struct cq_nvshmem, get_id)},
        {"nvshmem_my_pe", offsetof(struct cq_nvshmem, own_pe)},
        {"nvshmem_n_pes", offsetof(struct cq_nvshmem, pe_count)},
        {"nvshmem_ptr", offsetof(struct cq_nvshmem, peer_address)},
        {"nvshmemx_mc_ptr", offsetof(struct cq_nvshmem, multicast_address)},
        {"nvshmemx_hostlib_init_attr", offsetof(struct cq_nvshmem, start)},
        {"nvshmem_align", offsetof(struct cq_nvshmem, allocate)},
        {"nvshmem_free", offsetof(struct cq_nvshmem, free)},
    };
    const cliq_status status =
        cq_library_load("libnvshmem_host.so.3", symbols, CQ_COUNT_OF(symbols), nvshmem);
    if (status == CLIQ_OK)
        return CLIQ_OK;
    return CQ_FAIL(status, "%s; CLIQ_WIN_NVSHMEM needs NVSHMEM 3: add its lib folder to LD_LIBRARY_PATH",
                   cq_error());
}

/* All ranks are on one host, so NVSHMEM is kept from opening an outside port. The environment is the only way
 * to tell it; it reads that at the first of the two calls below. Returns whether to undo this afterwards. */
#define INTERFACE "NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME"

static bool keep_to_loopback(void) {
    return !getenv(INTERFACE) && setenv(INTERFACE, "lo", 0) == 0;
}

cliq_status cq_nvshmem_make_id(const struct cq_nvshmem *nvshmem, struct cq_nvshmem_id *id) {
    *id = (struct cq_nvshmem_id){VERSION_OF(*id)};
    const bool has_set = keep_to_loopback();
    const int result = nvshmem->get_id(id);
    if (has_set)
        unsetenv(INTERFACE);
    return result ? CQ_FAIL(CLIQ_ERR_DEVICE, "nvshmemx_get_uniqueid failed with %d; set NVSHMEM_DEBUG=INFO",
                            result)
                  : CLIQ_OK;
}

bool cq_nvshmem_start(const struct cq_nvshmem *nvshmem, struct cq_nvshmem_id *id, int pe, int pe_count) {
    struct attributes attributes = {
        .version = VERSION_OF(struct attributes),
        .arguments = {VERSION_OF(struct arguments), {VERSION_OF(struct id_arguments), id, pe, pe_count}}};
    const bool has_set = keep_to_loopback();
    const int result = nvshmem->start(START_BY_ID, &attributes);
    if (has_set)
        unsetenv(INTERFACE);
    /* It reports success even if only the bootstrap has worked. */
    return result == 0 && nvshmem->state() >= CQ_NVSHMEM_STARTED;
}
