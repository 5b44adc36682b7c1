/* `cliq doctor`. Where it can, it tries a thing instead of asking whether it would work. */
#include <arpa/inet.h>
#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include "api/comm.h"
#include "base/machine.h"
#include "inspect/inspect.h"

static const char usage[] =
    "usage: cliq doctor\n"
    "Shows what this host offers, which paths cliq would take, and how to get the others.\n"
    "The exit status is 1 if a setting is bad or a trial fails.\n";

void heading(const char *text) {
    printf("%s\n", text);
}

static void print_line(const char *subject, const char *opening, const char *format, va_list arguments) {
    printf("  %-22s %s", subject, opening);
    vprintf(format, arguments);
    putchar('\n');
}

void finding(const char *subject, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    print_line(subject, "", format, arguments);
    va_end(arguments);
}

void remedy(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    print_line("", "Remedy: ", format, arguments);
    va_end(arguments);
}

static bool examine_settings(struct cq_settings *settings) {
    bool any_is_set = false;
    heading("Settings");
    for (enum cq_setting setting = 0; setting < CQ_SETTING_COUNT; setting++) {
        if (cq_setting_text(setting))
            finding(cq_setting_rules[setting].name, "%s", shown_setting(setting));
        any_is_set |= cq_setting_text(setting) != NULL;
    }
    if (!any_is_set)
        finding("all", "at their defaults; `cliq settings` lists them");
    const cliq_status status = cq_settings_read(settings);
    if (status != CLIQ_OK)
        finding("bad", "%s", cq_error());
    return status == CLIQ_OK;
}

static void examine_processor(const struct cq_settings *settings) {
    const struct cq_instruction_set *set;
    struct cq_phrase usable = {""};
    cpu_set_t allowed = {0};
    heading("Processor");
    for (enum cq_simd simd = CQ_SIMD_PORTABLE; simd <= CQ_SIMD_NEON; simd++) {
        if (cq_instruction_set_choose(simd, &set) == CLIQ_OK)
            usable = cq_phrase("%s%s%s", usable.text, *usable.text ? ", " : "", set->name);
    }
    finding("instructions", "%s", usable.text);
    const bool is_usable =
        cq_instruction_set_choose((enum cq_simd)settings->value[CQ_SET_SIMD], &set) == CLIQ_OK;
    finding("reductions use", "%s", is_usable ? set->name : cq_error());
    finding("caches", "%zu KiB, %zu KiB and %zu KiB", cq_cache_bytes(1) / CQ_KIB, cq_cache_bytes(2) / CQ_KIB,
            cq_cache_bytes(3) / CQ_KIB);
    sched_getaffinity(0, sizeof allowed, &allowed);
    finding("processors", "%d; more ranks than that take turns, and do not spin", CPU_COUNT(&allowed));
    if (cq_cpu_quota() < CPU_COUNT(&allowed)) {
        finding("CPU quota", "%d processors; with more ranks, waits sleep almost at once", cq_cpu_quota());
        remedy("raise the control group's cpu.max");
    }
}

static void examine_limit(const char *subject, unsigned resource, rlim_t unit, rlim_t enough,
                          const char *advice) {
    struct rlimit limit = {0};
    getrlimit(resource, &limit);
    if (limit.rlim_cur == RLIM_INFINITY)
        finding(subject, "unlimited");
    else
        finding(subject, "%ju%s", (uintmax_t)(limit.rlim_cur / unit), unit == 1 ? "" : " KiB");
    if (limit.rlim_cur < enough)
        remedy("%s", advice);
}

static void examine_limits(void) {
    heading("Limits");
    examine_limit("open files", RLIMIT_NOFILE, 1, 1024, "`ulimit -n 1024` or more, for jobs with many ranks");
    examine_limit("file size", RLIMIT_FSIZE, CQ_KIB, RLIM_INFINITY,
                  "`ulimit -f unlimited`, since it bounds windows");
    examine_limit("locked memory", RLIMIT_MEMLOCK, CQ_KIB, RLIM_INFINITY,
                  "for RDMA, which locks its windows, `ulimit -l unlimited`");
    if (cq_memory_available() != SIZE_MAX)
        finding("free memory", "%zu MiB", cq_memory_available() / CQ_MIB);
}

/* ---- Two processes on this host ---- */

static void describe_host_paths(const cliq_comm *comm) {
    const struct cq_host *host = &comm->host;
    if (comm->spread) {
        finding("link", "the one between hosts, since CLIQ_LINKS leaves out shm");
        remedy("unset CLIQ_LINKS");
        return;
    }
    finding("link", "shared memory");
    finding("all-reduce",
            "packets to %d bytes, one-shot to %zu, then two-shot; zero-copy in windows from %zu",
            CQ_PACKET_BYTES, host->one_shot_most, host->zero_copy_from);
    finding("large blocks", "%s", host->remote.is_usable ? "one copy, by process_vm_readv" : "two copies");
    if (!host->remote.is_usable)
        remedy("%s", prctl(PR_GET_SECCOMP)
                         ? "run without a seccomp filter, under which process_vm_readv is not tried"
                         : "allow process_vm_readv: `sysctl kernel.yama.ptrace_scope=0`");
}

static cliq_status try_rank(const cliq_id *id, int rank) {
    cliq_comm *comm;
    int32_t sum = rank + 1;
    CQ_TRY(cliq_comm_create(id, rank, 2, &(cliq_options){sizeof(cliq_options), 30, CLIQ_GPU_NONE}, &comm));
    cliq_status status = cliq_allreduce(comm, &sum, &sum, 1, CLIQ_I32, CLIQ_SUM, CLIQ_NOW);
    if (status == CLIQ_OK && sum != 3)
        status = CQ_FAIL(CLIQ_ERR_SYSTEM, "1 + 2 gave %d", sum);
    if (status == CLIQ_OK && rank == 0)
        describe_host_paths(comm);
    cliq_comm_free(comm);
    return status;
}

static bool try_host(void) {
    cliq_id id;
    heading("Two ranks on this host");
    fflush(stdout);
    cliq_status status = cliq_id_create(NULL, &id);
    const pid_t other = status == CLIQ_OK ? fork() : -1;
    if (other == 0)
        _exit(try_rank(&id, 1) != CLIQ_OK);
    if (status == CLIQ_OK)
        status = other > 0 ? try_rank(&id, 0) : CQ_FAIL(CLIQ_ERR_SYSTEM, "cannot start a process: %m");
    if (other > 0)
        waitpid(other, NULL, 0);
    finding("trial", "%s%s", status == CLIQ_OK ? "passed" : "FAILED: ", status == CLIQ_OK ? "" : cq_error());
    return status == CLIQ_OK;
}

/* ---- Between hosts ---- */

static struct cq_phrase address_phrase(const unsigned char bytes[16]) {
    struct cq_phrase phrase = {""};
    const bool is_v4 = memcmp(bytes, cq_loopback_ip.bytes, 12) == 0;
    inet_ntop(is_v4 ? AF_INET : AF_INET6, bytes + (is_v4 ? 12 : 0), phrase.text, sizeof phrase.text);
    return phrase;
}

/* Returns whether a port can be used. */
static bool examine_rdma(void) {
    int count = 0;
    bool any_serves = false;
    if (cliq_rdma_count(&count) != CLIQ_OK) {
        finding("RDMA", "none: %s", cq_error());
        remedy("install libibverbs and the card's provider (ibverbs-providers)");
    } else if (count == 0) {
        finding("RDMA", "no port");
        remedy("load the card's driver, and in a container pass /dev/infiniband in; see `ibv_devinfo`");
    }
    for (int index = 0; index < count; index++) {
        cliq_rdma_port port;
        if (cliq_rdma_describe(index, &port) != CLIQ_OK) {
            finding("RDMA", "%s", cq_error());
            continue;
        }
        finding(cq_phrase("%s:%d", port.device, port.port).text, "%s, %s, %s",
                port.is_ethernet ? "RoCE" : "InfiniBand", port.is_active ? "active" : "down",
                port.gid_index < 0
                    ? "no usable GID"
                    : cq_phrase("GID %d (%s)", port.gid_index, address_phrase(port.gid).text).text);
        if (!port.is_active)
            remedy("check the cable, and %s",
                   port.is_ethernet ? "bring the interface up" : "the subnet manager");
        else if (port.gid_index < 0)
            remedy("give its interface an address, or name a GID in CLIQ_RDMA_GID");
        any_serves |= port.is_active && port.gid_index >= 0;
    }
    return any_serves;
}

static bool examine_network(const struct cq_settings *settings) {
    struct cq_ip ips[CQ_VENUE_ADDRESSES];
    size_t count = 0;
    const uint64_t links = settings->value[CQ_SET_LINKS];
    heading("Between hosts");
    const cliq_status status = cq_own_addresses(ips, CQ_COUNT_OF(ips), &count);
    if (status != CLIQ_OK)
        finding("address", "%s", cq_error());
    for (size_t i = 0; status == CLIQ_OK && i < count; i++)
        finding("address", "%s%s", address_phrase(ips[i].bytes).text,
                cq_ip_is_loopback(ips[i]) ? ", which no other host can reach" : "");
    const bool has_rdma = examine_rdma();
    if (has_rdma && links & CQ_LINK_VERBS)
        finding("link", "verbs, if every host has a port");
    else if (links & CQ_LINK_TCP)
        finding("link", "TCP, since %s", has_rdma ? "CLIQ_LINKS leaves out verbs" : "no RDMA port serves");
    else
        finding("link", "none, since CLIQ_LINKS leaves out tcp");
    return status == CLIQ_OK;
}

int doctor_command(int argc, char **argv) {
    struct cq_settings settings;
    next_option(argc, argv, "", &(struct option){0}, usage);
    if (optind < argc)
        quit(EXIT_USAGE, "takes no argument, but got \"%s\"", argv[optind]);
    printf("cliq %s\n", cliq_version());
    bool is_well = examine_settings(&settings);
    unsetenv(cq_setting_rules[CQ_SET_TRACE].name); /* the trials must not replace a job's trace */
    examine_processor(&settings);
    examine_limits();
    is_well &= try_host(); /* it forks, so it comes before any driver is loaded */
    is_well &= examine_network(&settings);
    is_well &= examine_gpus();
    return is_well ? EXIT_SUCCESS : EXIT_FAILURE;
}
