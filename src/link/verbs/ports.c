/* Loading libibverbs, and listing the host's ports. */
#include <errno.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "link/verbs/library.h"

struct functions cq_verbs;

static cliq_status load(void) {
    static const struct cq_symbol symbols[] = {EACH_VERB(CQ_FUNCTION_SYMBOL)};
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    static bool is_loaded;
    pthread_mutex_lock(&lock);
    const cliq_status status =
        is_loaded ? CLIQ_OK : cq_library_load("libibverbs.so.1", symbols, CQ_COUNT_OF(symbols), &cq_verbs);
    is_loaded = status == CLIQ_OK;
    pthread_mutex_unlock(&lock);
    return status;
}

/* RoCE's first GIDs are link-local or of version 1, and neither crosses a router. */
static int merit_of(const struct ibv_gid_entry *entry) {
    static const unsigned char ipv4[12] = {[10] = 0xff, 0xff};
    const unsigned char *gid = entry->gid.raw;
    const bool is_ipv4 = memcmp(gid, ipv4, sizeof ipv4) == 0;
    const bool is_link_local =
        is_ipv4 ? gid[12] == 169 && gid[13] == 254 : gid[0] == 0xfe && (gid[1] & 0xc0) == 0x80;
    if (entry->gid_type == IBV_GID_TYPE_IB)
        return 1;
    return 1 + 4 * (entry->gid_type == IBV_GID_TYPE_ROCE_V2) + 2 * !is_link_local +
           (is_ipv4 && !is_link_local);
}

static void choose_gid(struct ibv_context *context, struct cq_port_facts *port, uint64_t named) {
    int best = 0;
    for (int index = 0; index < port->attributes.gid_tbl_len && index <= UINT8_MAX; index++) {
        struct ibv_gid_entry entry;
        if ((named != CQ_UNSET && named != (uint64_t)index) ||
            cq_verbs._ibv_query_gid_ex(context, (uint32_t)port->shown.port, (uint32_t)index, &entry, 0,
                                       sizeof entry) != 0 ||
            merit_of(&entry) <= best)
            continue;
        best = merit_of(&entry);
        port->shown.gid_index = index;
        memcpy(port->shown.gid, entry.gid.raw, sizeof port->shown.gid);
    }
}

static cliq_status add_ports(struct cq_port_list *list, struct ibv_context *context, uint64_t gid) {
    struct ibv_device_attr limits;
    if (cq_verbs.ibv_query_device(context, &limits) != 0)
        return CLIQ_OK;
    for (int number = 1; number <= limits.phys_port_cnt; number++) {
        struct cq_port_facts port = {{.port = number, .gid_index = -1}, context->device};
        if (cq_verbs.ibv_query_port(context, (uint8_t)number, (void *)&port.attributes) != 0)
            continue;
        snprintf(port.shown.device, sizeof port.shown.device, "%s", context->device->name);
        port.shown.is_active = port.attributes.state == IBV_PORT_ACTIVE;
        port.shown.is_ethernet = port.attributes.link_layer == IBV_LINK_LAYER_ETHERNET;
        if (context->device->transport_type == IBV_TRANSPORT_IB) /* others connect in ways of their own */
            choose_gid(context, &port, gid);
        struct cq_port_facts *longer = realloc(list->ports, ((size_t)list->count + 1) * sizeof port);
        if (!longer)
            return cq_fail_memory("a list of ports");
        (list->ports = longer)[list->count++] = port;
    }
    return CLIQ_OK;
}

static int compare_ports(const void *a, const void *b) {
    const cliq_rdma_port *first = a;
    const cliq_rdma_port *second = b;
    const int order = strverscmp(first->device, second->device);
    return order ? order : first->port - second->port;
}

cliq_status cq_port_list_read(struct cq_port_list *list, const struct cq_settings *settings) {
    *list = (struct cq_port_list){0};
    CQ_TRY(load());
    if (!(list->devices = cq_verbs.ibv_get_device_list(NULL))) /* ENOSYS: the kernel has no RDMA */
        return errno == ENOSYS ? CLIQ_OK : cq_fail_system(errno, "list the RDMA devices");
    cliq_status status = CLIQ_OK;
    for (struct ibv_device **device = list->devices; *device && status == CLIQ_OK; device++) {
        struct ibv_context *context = cq_verbs.ibv_open_device(*device);
        if (!context) /* a container may see devices that it was not given */
            continue;
        status = add_ports(list, context, settings->value[CQ_SET_RDMA_GID]);
        cq_verbs.ibv_close_device(context);
    }
    if (list->ports)
        qsort(list->ports, (size_t)list->count, sizeof *list->ports, compare_ports);
    return status;
}

void cq_port_list_free(struct cq_port_list *list) {
    if (list->devices)
        cq_verbs.ibv_free_device_list(list->devices);
    free(list->ports);
}

cliq_status cq_rdma_list(const struct cq_settings *settings, cliq_rdma_port **ports, int *count) {
    struct cq_port_list list;
    cliq_status status = cq_port_list_read(&list, settings);
    *ports = status == CLIQ_OK ? calloc((size_t)list.count + 1, sizeof **ports) : NULL;
    if (status == CLIQ_OK && !*ports)
        status = cq_fail_memory("a list of ports");
    for (*count = 0; *ports && *count < list.count; ++*count)
        (*ports)[*count] = list.ports[*count].shown;
    cq_port_list_free(&list);
    return status;
}
