/* Choosing and opening a rank's ports, and registering memory with them. */
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include "base/parse.h"
#include "link/verbs/library.h"

/* What a rank needs to talk to one peer, roughly. */
#define LEAST_LOCKABLE CQ_MIB

cliq_status cq_adapter_fail(const struct cq_adapter *adapter, int error, const char *doing) {
    struct rlimit limit;
    if ((error == ENOMEM || error == EPERM) && getrlimit(RLIMIT_MEMLOCK, &limit) == 0 &&
        limit.rlim_cur != RLIM_INFINITY)
        return CQ_FAIL(CLIQ_ERR_LIMIT,
                       "cannot %s on %s: this process may lock only %ju bytes; raise that with `ulimit -l "
                       "unlimited`, or `--ulimit memlock=-1` for a container",
                       doing, adapter->name, (uintmax_t)limit.rlim_cur);
    return cq_fail_system(error, cq_phrase("%s on %s", doing, adapter->name).text);
}

cliq_status cq_adapter_register(const struct cq_adapter *adapter, void *address, size_t bytes, int access,
                                struct ibv_mr **region) {
    if ((*region = cq_verbs.ibv_reg_mr(adapter->domain, address, bytes, access)))
        return CLIQ_OK;
    const int error = errno;
    return cq_adapter_fail(adapter, error, cq_phrase("register %zu bytes", bytes).text);
}

const char *cq_adapter_name(const struct cq_adapter *adapter) {
    return adapter->name;
}

/* ---- Choosing ---- */

static bool is_on_own_node(const struct ibv_device *device) {
    char path[IBV_SYSFS_PATH_MAX + 32];
    char text[16] = "";
    unsigned processor = 0, own = 0;
    uint64_t node = UINT64_MAX;
    snprintf(path, sizeof path, "%s/device/numa_node", device->ibdev_path);
    FILE *file = fopen(path, "re");
    const bool is_known = file && fgets(text, sizeof text, file) && cq_parse_number(text, &node);
    if (file)
        fclose(file);
    return is_known && getcpu(&processor, &own) == 0 && own == node;
}

/* How many PCI bridges have both the card and the GPU below them, plus a constant. */
static unsigned shared_bridges(const struct ibv_device *device, const struct cq_gpu *gpu) {
    char link[IBV_SYSFS_PATH_MAX + 32], card[PATH_MAX], other[PATH_MAX];
    unsigned count = 0;
    snprintf(link, sizeof link, "%s/device", device->ibdev_path);
    if (!gpu || !realpath(link, card) ||
        !realpath(cq_phrase("/sys/bus/pci/devices/%s", gpu->facts.bus).text, other))
        return 0;
    for (size_t i = 0; card[i] && card[i] == other[i]; i++)
        count += card[i] == '/';
    return count;
}

static uint64_t gigabits(const struct ibv_port_attr *port) {
    static const unsigned lanes[] = {1, 4, 8, 12, 2};
    static const unsigned rates[] = {2, 5, 10, 10, 14, 25, 50, 100};
    const unsigned width = (unsigned)__builtin_ffs(port->active_width) - 1;
    const unsigned speed = (unsigned)__builtin_ffs(port->active_speed) - 1;
    return width < CQ_COUNT_OF(lanes) && speed < CQ_COUNT_OF(rates) ? lanes[width] * rates[speed] : 0;
}

/* 0 for a port that cannot serve. Kind and speed come before nearness, since a host's lesser ports are
 * usually on another network. */
static uint64_t merit_of(const struct cq_port_facts *port, const char *names, const struct cq_gpu *gpu) {
    if (!port->shown.is_active || port->shown.gid_index < 0 ||
        (names && !cq_is_listed(names, port->shown.device, port->shown.port)))
        return 0;
    return (uint64_t)!port->shown.is_ethernet << 40 | gigabits(&port->attributes) << 20 |
           shared_bridges(port->device, gpu) << 2 | (unsigned)is_on_own_node(port->device) << 1 | 1;
}

/* Takes one of the best out of the running, or returns -1. */
static int pick(uint64_t *merits, int count, int turn) {
    uint64_t best = 1;
    int ties = 0;
    for (int i = 0; i < count; i++) {
        ties = merits[i] > best ? 1 : ties + (merits[i] == best);
        best = cq_max(best, merits[i]);
    }
    for (int i = 0, passed = 0; ties && i < count; i++) {
        if (merits[i] == best && passed++ == turn % ties) {
            merits[i] = 0;
            return i;
        }
    }
    return -1;
}

/* ---- Opening ---- */

static cliq_status try_locking(const struct cq_adapter *adapter) {
    struct ibv_mr *region;
    void *memory = mmap(NULL, LEAST_LOCKABLE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED)
        return cq_fail_memory("an RDMA port");
    const cliq_status status =
        cq_adapter_register(adapter, memory, LEAST_LOCKABLE, IBV_ACCESS_LOCAL_WRITE, &region);
    if (status == CLIQ_OK)
        cq_verbs.ibv_dereg_mr(region);
    munmap(memory, LEAST_LOCKABLE);
    return status;
}

static cliq_status add_adapter(struct cq_adapters *adapters, const struct cq_port_facts *port, int index,
                               const struct cq_settings *settings) {
    struct cq_adapter *adapter = malloc(sizeof *adapter);
    if (!adapter)
        return cq_fail_memory("an RDMA port");
    *adapter = (struct cq_adapter){*port, .service_level = (uint8_t)settings->value[CQ_SET_RDMA_LEVEL],
                                   .traffic_class = (uint8_t)settings->value[CQ_SET_RDMA_CLASS]};
    snprintf(adapter->name, sizeof adapter->name, "%s port %d", port->shown.device, port->shown.port);
    const int rail = adapters->count++;
    adapters->adapter[rail] = adapter;
    adapters->index[rail] = index;
    if (!(adapter->context = cq_verbs.ibv_open_device(port->device)) ||
        (errno = cq_verbs.ibv_query_device(adapter->context, &adapter->limits)) != 0 ||
        !(adapter->domain = cq_verbs.ibv_alloc_pd(adapter->context)) ||
        !(adapter->channel = cq_verbs.ibv_create_comp_channel(adapter->context)) ||
        fcntl(adapter->channel->fd, F_SETFL, O_NONBLOCK) != 0)
        return cq_adapter_fail(adapter, errno, "start RDMA");
    adapter->depth = (uint32_t)cq_min(settings->value[CQ_SET_RDMA_DEPTH], (size_t)adapter->limits.max_qp_wr);
    adapters->event_fd[rail] = adapter->channel->fd;
    if (rail > 0)
        return CLIQ_OK;
    adapters->fabric = port->shown.is_ethernet ? CQ_ROCE : CQ_INFINIBAND;
    adapters->has_atomics = adapter->limits.atomic_cap != IBV_ATOMIC_NONE;
    return try_locking(adapter);
}

static cliq_status fail_no_port(const struct cq_port_list *list, const struct cq_settings *settings,
                                const char *names) {
    const bool names_gid = settings->value[CQ_SET_RDMA_GID] != CQ_UNSET;
    if (list->count == 0) /* settings for a cluster's cards may well reach a host that has none */
        return CQ_FAIL(CLIQ_ERR_UNSUPPORTED, "this process can open no RDMA device");
    return CQ_FAIL(names || names_gid ? CLIQ_ERR_ARGUMENT : CLIQ_ERR_UNSUPPORTED,
                   "no RDMA port%s is active and has %s; see `cliq doctor`",
                   names ? cq_phrase(" in CLIQ_RDMA_PORTS (\"%.80s\")", names).text : "",
                   names_gid ? "the GID that CLIQ_RDMA_GID names" : "a GID");
}

static cliq_status open_best(struct cq_adapters *adapters, const struct cq_port_list *list,
                             const struct cq_settings *settings, const struct cq_gpu *gpu, int turn) {
    uint64_t merits[64];
    const char *names = cq_setting_text(CQ_SET_RDMA_PORTS);
    const int count = (int)cq_min((size_t)list->count, CQ_COUNT_OF(merits));
    for (int i = 0; i < count; i++)
        merits[i] = merit_of(&list->ports[i], names, gpu);
    /* Named ports that are alike keep their order, since each is joined to the peer's in the same place. */
    for (int index; adapters->count < (names ? CQ_MOST_RAILS : 1) &&
                    (index = pick(merits, count, names ? 0 : turn)) >= 0;) {
        const struct cq_port_facts *port = &list->ports[index];
        if (adapters->count == 0 || port->shown.is_ethernet == (adapters->fabric == CQ_ROCE))
            CQ_TRY(add_adapter(adapters, port, index, settings));
    }
    return adapters->count ? CLIQ_OK : fail_no_port(list, settings, names);
}

cliq_status cq_adapters_open(struct cq_adapters *adapters, const struct cq_settings *settings,
                             const struct cq_gpu *gpu, int turn) {
    struct cq_port_list list;
    *adapters = (struct cq_adapters){0};
    cliq_status status = cq_port_list_read(&list, settings);
    if (status == CLIQ_OK)
        status = open_best(adapters, &list, settings, gpu, turn);
    if (status != CLIQ_OK)
        cq_adapters_close(adapters);
    cq_port_list_free(&list);
    return status;
}

void cq_adapters_close(struct cq_adapters *adapters) {
    for (int i = 0; i < adapters->count; i++) {
        struct cq_adapter *adapter = adapters->adapter[i];
        if (adapter->channel)
            cq_verbs.ibv_destroy_comp_channel(adapter->channel);
        if (adapter->domain)
            cq_verbs.ibv_dealloc_pd(adapter->domain);
        if (adapter->context)
            cq_verbs.ibv_close_device(adapter->context);
        free(adapter);
    }
    *adapters = (struct cq_adapters){0};
}

void cq_adapters_take_events(const struct cq_adapters *adapters) {
    struct ibv_cq *queue;
    void *is_armed;
    for (int i = 0; i < adapters->count; i++) {
        while (cq_verbs.ibv_get_cq_event(adapters->adapter[i]->channel, &queue, &is_armed) == 0) {
            cq_verbs.ibv_ack_cq_events(queue, 1);
            *(bool *)is_armed = false;
        }
    }
}

/* ---- Registering. Never with relaxed ordering, under which a signal could overtake its data. ---- */

/* The second way works where a peer memory module is loaded. */
static struct ibv_mr *register_device(const struct cq_adapter *adapter, const struct cq_gpu *gpu,
                                      char *address, size_t bytes, int access) {
    struct ibv_mr *region = NULL;
    struct cq_visit visit;
    uint64_t offset;
    int fd;
    if (cq_gpu_enter(gpu, &visit) != CLIQ_OK)
        return NULL;
    if (gpu->driver->export_dmabuf(address, bytes, &fd, &offset) == CLIQ_OK) {
        region = cq_verbs.ibv_reg_dmabuf_mr(adapter->domain, offset, bytes, (uintptr_t)address, fd, access);
        close(fd);
    }
    cq_gpu_leave(&visit);
    return region ? region : cq_verbs.ibv_reg_mr(adapter->domain, address, bytes, access);
}

cliq_status cq_rdma_register(const struct cq_adapters *adapters, unsigned rails, const struct cq_gpu *gpu,
                             char *address, size_t bytes, struct cq_registration *registration) {
    *registration = (struct cq_registration){0};
    for (int i = 0; bytes && i < adapters->count; i++) {
        const struct cq_adapter *adapter = adapters->adapter[i];
        const int access = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ |
                           (adapter->limits.atomic_cap != IBV_ATOMIC_NONE ? IBV_ACCESS_REMOTE_ATOMIC : 0);
        struct ibv_mr *region = NULL;
        if (rails >> i & 1 && gpu)
            region = register_device(adapter, gpu, address, bytes, access);
        else if (rails >> i & 1)
            CQ_TRY(cq_adapter_register(adapter, address, bytes, access, &region));
        if (!region)
            continue;
        registration->rails |= (uint8_t)(1U << i);
        registration->region[i] = region;
        registration->local_key[i] = region->lkey;
        registration->remote_key[i] = region->rkey;
    }
    return CLIQ_OK;
}

void cq_rdma_deregister(struct cq_registration *registration) {
    for (int i = 0; i < CQ_MOST_RAILS; i++) {
        if (registration->region[i])
            cq_verbs.ibv_dereg_mr(registration->region[i]);
    }
    *registration = (struct cq_registration){0};
}
