#include "base/machine.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>
#include <unistd.h>

#include "base/error.h"

#define UNKNOWN SIZE_MAX

static bool read_text(const char *folder, const char *name, char *text, size_t capacity) {
    char path[PATH_MAX];
    if (snprintf(path, sizeof path, "%s/%s", folder, name) >= (int)sizeof path)
        return false;
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        return false;
    ssize_t length = read(fd, text, capacity - 1);
    close(fd);
    text[length > 0 ? length : 0] = '\0';
    return length > 0;
}

/* The number after the first `label` in a small file. "max" and negative numbers are UNKNOWN. */
static size_t read_number(const char *folder, const char *name, const char *label) {
    char text[4096];
    const char *found = read_text(folder, name, text, sizeof text) ? strstr(text, label) : NULL;
    if (!found)
        return UNKNOWN;
    const char *digits = found + strlen(label);
    char *end;
    long long number = strtoll(digits, &end, 10);
    return end == digits || number < 0 ? UNKNOWN : (size_t)number;
}

/* The least of `measure` over this process's version 2 control group and its ancestors. */
static size_t least_over_cgroups(size_t (*measure)(const char *folder)) {
    static const char root[] = "/sys/fs/cgroup";
    char membership[2048];
    char folder[sizeof root + sizeof membership];
    const char *path =
        read_text("/proc/self", "cgroup", membership, sizeof membership) ? strstr(membership, "0::/") : NULL;
    path = path ? path + strlen("0::") : "";
    snprintf(folder, sizeof folder, "%s%.*s", root, (int)strcspn(path, "\n"), path);

    size_t least = measure(folder);
    for (char *slash; (slash = strrchr(folder + strlen(root), '/'));) {
        *slash = '\0';
        least = cq_min(least, measure(folder));
    }
    return least;
}

size_t cq_page_bytes(void) {
    return (size_t)sysconf(_SC_PAGESIZE);
}

size_t cq_cache_bytes(int level) {
    /* sysfs gives the cache that this core can use; sysconf adds up all of a chiplet processor's. */
    for (int index = 0;; index++) {
        char folder[64];
        char type[16];
        snprintf(folder, sizeof folder, "/sys/devices/system/cpu/cpu0/cache/index%d", index);
        if (!read_text(folder, "type", type, sizeof type))
            break;
        if (type[0] == 'I' || read_number(folder, "level", "") != (size_t)level)
            continue;
        size_t kib = read_number(folder, "size", "");
        if (kib != UNKNOWN && kib > 0)
            return kib * CQ_KIB;
    }
    const size_t typical[] = {32 * CQ_KIB, CQ_MIB, 32 * CQ_MIB};
    return typical[level - 1];
}

static size_t processors_in(size_t quota, size_t period) {
    return quota == UNKNOWN || period == UNKNOWN || period == 0 ? UNKNOWN : quota / period;
}

static size_t cgroup_processors(const char *folder) {
    return processors_in(read_number(folder, "cpu.max", ""), read_number(folder, "cpu.max", " "));
}

int cq_cpu_quota(void) {
    size_t version_1 = processors_in(read_number("/sys/fs/cgroup/cpu", "cpu.cfs_quota_us", ""),
                                     read_number("/sys/fs/cgroup/cpu", "cpu.cfs_period_us", ""));
    return (int)cq_min(cq_min(version_1, least_over_cgroups(cgroup_processors)), INT_MAX);
}

static size_t cgroup_memory_left(const char *folder) {
    size_t limit = read_number(folder, "memory.max", "");
    size_t anonymous = read_number(folder, "memory.stat", "anon ");
    size_t shared = read_number(folder, "memory.stat", "shmem ");
    if (limit == UNKNOWN || anonymous == UNKNOWN || shared == UNKNOWN)
        return limit;
    return limit - cq_min(limit, anonymous + shared); /* the page cache gives way */
}

size_t cq_memory_available(void) {
    size_t memory_kib = read_number("/proc", "meminfo", "MemAvailable:");
    size_t swap_kib = read_number("/proc", "meminfo", "SwapFree:");
    size_t host = memory_kib == UNKNOWN || swap_kib == UNKNOWN ? UNKNOWN : (memory_kib + swap_kib) * CQ_KIB;
    size_t version_1 = read_number("/sys/fs/cgroup/memory", "memory.limit_in_bytes", "");
    return cq_min(cq_min(host, version_1), least_over_cgroups(cgroup_memory_left));
}

cliq_status cq_random_bytes(void *bytes, size_t count) {
    for (size_t done = 0; done < count;) {
        ssize_t got = getrandom((char *)bytes + done, count - done, 0);
        if (got < 0 && errno != EINTR)
            return cq_fail_system(errno, "get random bytes");
        done += got > 0 ? (size_t)got : 0;
    }
    return CLIQ_OK;
}

bool cq_processor_is_intel(void) {
#if defined(__x86_64__)
    return __builtin_cpu_is("intel");
#else
    return false;
#endif
}
