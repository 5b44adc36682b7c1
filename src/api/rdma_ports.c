/* Listing the host's RDMA ports. */
#include <stdlib.h>
#include <strings.h>

#include "api/comm.h"

static cliq_status list_ports(cliq_rdma_port **ports, int *count) {
    struct cq_settings settings;
    CQ_TRY(cq_settings_read(&settings));
    return cq_rdma_list(&settings, ports, count);
}

static cliq_status count_ports(int *count) {
    cliq_rdma_port *ports;
    CQ_REQUIRE(count, "count is NULL");
    *count = 0;
    CQ_TRY(list_ports(&ports, count));
    free(ports);
    return CLIQ_OK;
}

cliq_status cliq_rdma_count(int *count) {
    return CQ_RESULT(count_ports(count));
}

static cliq_status describe(int index, cliq_rdma_port *port) {
    cliq_rdma_port *ports;
    int count;
    CQ_REQUIRE(port, "port is NULL");
    CQ_TRY(list_ports(&ports, &count));
    const bool exists = index >= 0 && index < count;
    if (exists)
        *port = ports[index];
    free(ports);
    CQ_REQUIRE(exists, "index is %d, but this host has %d RDMA ports", index, count);
    return CLIQ_OK;
}

cliq_status cliq_rdma_describe(int index, cliq_rdma_port *port) {
    return CQ_RESULT(describe(index, port));
}

static cliq_status find(const char *name, int *index) {
    cliq_rdma_port *ports;
    int count;
    CQ_REQUIRE(name && index, "name or index is NULL");
    *index = -1;
    CQ_TRY(list_ports(&ports, &count));
    for (int i = count - 1; i >= 0; i--) {
        if (strcasecmp(name, ports[i].device) == 0 ||
            strcasecmp(name, cq_phrase("%s:%d", ports[i].device, ports[i].port).text) == 0)
            *index = i;
    }
    free(ports);
    CQ_REQUIRE(*index >= 0, "name is \"%.80s\", but this host has no such RDMA port; see `cliq doctor`",
               name);
    return CLIQ_OK;
}

cliq_status cliq_rdma_find(const char *name, int *index) {
    return CQ_RESULT(find(name, index));
}
