/* All device memory is one sparse memfd, made when the library is loaded and inherited by forks.
 *
 * To hold storage is to lock the byte at its id, through an open file description: the process's own, or an
 * exported one. So the kernel keeps the references, even of killed processes and of descriptors in flight. */
#include "machine.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <linux/futex.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "settings.h"

enum { SLOTS = 16384 };
#define FILE_BYTES ((off_t)1 << 60)
/* Garbage in all of a large allocation would take too long to write. */
#define SPOILT_BYTES (128 * KIB)

static struct machine {
    _Atomic uint32_t rings, has_sleepers;
    _Alignas(64) pthread_mutex_t lock;
    uint64_t created, next_offset;
    size_t slots_used;
    struct storage slot[SLOTS]; /* free where the id is 0 */
} *machine;

static int common_file; /* takes no locks, and so sees them all */
static int own_file;
static unsigned holds[SLOTS];

__attribute__((constructor)) static void create_machine(void) {
    pthread_mutexattr_t attributes;
    MUST((common_file = memfd_create("stand-in", MFD_CLOEXEC)) >= 0);
    MUST(ftruncate(common_file, FILE_BYTES) == 0);
    machine = mmap(NULL, sizeof *machine, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    MUST(machine != MAP_FAILED);
    pthread_mutexattr_init(&attributes);
    pthread_mutexattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
    pthread_mutexattr_setrobust(&attributes, PTHREAD_MUTEX_ROBUST);
    pthread_mutex_init(&machine->lock, &attributes);
}

static void lock_machine(void) {
    if (pthread_mutex_lock(&machine->lock) == EOWNERDEAD)
        pthread_mutex_consistent(&machine->lock);
}

static void unlock_machine(void) {
    pthread_mutex_unlock(&machine->lock);
}

static int reopen_file(void) {
    char path[64];
    snprintf(path, sizeof path, "/proc/self/fd/%d", common_file);
    return open(path, O_RDWR | O_CLOEXEC);
}

static short lock_byte(int file, int command, short type, uint64_t id) {
    struct flock byte = {.l_type = type, .l_whence = SEEK_SET, .l_start = (off_t)id, .l_len = 1};
    MUST(fcntl(file, command, &byte) == 0);
    return byte.l_type;
}

static void reclaim_if_unheld(struct storage *storage) {
    if (!storage->id || lock_byte(common_file, F_OFD_GETLK, F_WRLCK, storage->id) != F_UNLCK)
        return;
    MUST(fallocate(common_file, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, (off_t)storage->offset,
                   (off_t)storage->bytes) == 0);
    storage->id = 0;
}

static void reclaim_all_unheld(void) {
    for (size_t i = 0; i < machine->slots_used; i++)
        reclaim_if_unheld(&machine->slot[i]);
}

void join_machine(void) {
    MUST((own_file = reopen_file()) >= 0);
    lock_machine();
    reclaim_all_unheld();
    unlock_machine();
}

static size_t unused_bytes(int device) {
    size_t used = 0;
    for (size_t i = 0; i < machine->slots_used; i++)
        used += machine->slot[i].id && machine->slot[i].device == device ? machine->slot[i].bytes : 0;
    return settings.memory_bytes - least(used, settings.memory_bytes);
}

size_t free_bytes(int device) {
    lock_machine();
    reclaim_all_unheld();
    const size_t bytes = unused_bytes(device);
    unlock_machine();
    return bytes;
}

static struct storage *hold(struct storage *storage) {
    if (holds[storage->id % SLOTS]++ == 0)
        lock_byte(own_file, F_OFD_SETLK, F_RDLCK, storage->id);
    return storage;
}

static void spoil(const struct storage *storage) {
    static char garbage[SPOILT_BYTES];
    if (!garbage[0])
        memset(garbage, 0xa5, sizeof garbage);
    MUST(pwrite(own_file, garbage, least(storage->bytes, SPOILT_BYTES), (off_t)storage->offset) > 0);
    MUST(pwrite(own_file, garbage, PAGE, (off_t)(storage->offset + storage->bytes - PAGE)) > 0);
}

struct storage *create_storage(int device, size_t bytes, unsigned handle_types) {
    struct storage *storage = NULL;
    size_t slot = 0;
    lock_machine();
    if (bytes > unused_bytes(device) || machine->slots_used == SLOTS)
        reclaim_all_unheld();
    while (slot < SLOTS && machine->slot[slot].id)
        slot++;
    if (slot < SLOTS && bytes <= unused_bytes(device)) {
        machine->slots_used += slot == machine->slots_used;
        machine->next_offset += bytes;
        machine->slot[slot] = (struct storage){++machine->created * SLOTS + slot,
                                               machine->next_offset - bytes, bytes, device, handle_types};
        storage = hold(&machine->slot[slot]);
    }
    unlock_machine();
    if (storage && device != NO_DEVICE)
        spoil(storage);
    return storage;
}

struct storage *hold_storage(uint64_t id) {
    struct storage *storage = &machine->slot[id % SLOTS];
    lock_machine();
    reclaim_if_unheld(storage);
    storage = id && storage->id == id ? hold(storage) : NULL;
    unlock_machine();
    return storage;
}

void drop_storage(struct storage *storage) {
    if (--holds[storage->id % SLOTS] > 0)
        return;
    lock_machine();
    lock_byte(own_file, F_OFD_SETLK, F_UNLCK, storage->id);
    reclaim_if_unheld(storage);
    unlock_machine();
}

/* The descriptor's position names the storage. */
int export_storage(const struct storage *storage) {
    const int fd = reopen_file();
    if (fd >= 0) {
        lock_byte(fd, F_OFD_SETLK, F_RDLCK, storage->id);
        MUST(lseek(fd, (off_t)storage->id, SEEK_SET) > 0);
    }
    return fd;
}

struct storage *import_storage(int fd) {
    struct stat theirs;
    struct stat ours;
    if (fstat(fd, &theirs) != 0 || fstat(common_file, &ours) != 0 || theirs.st_ino != ours.st_ino ||
        theirs.st_dev != ours.st_dev)
        return NULL;
    return hold_storage((uint64_t)lseek(fd, 0, SEEK_CUR));
}

void *map_storage(void *address, size_t bytes, int protection, uint64_t offset) {
    address =
        mmap(address, bytes, protection, MAP_SHARED | (address ? MAP_FIXED : 0), common_file, (off_t)offset);
    MUST(address != MAP_FAILED);
    return address;
}

uint32_t count_rings(void) {
    return machine->rings;
}

void ring_bell(void) {
    machine->rings++;
    if (machine->has_sleepers && atomic_exchange(&machine->has_sleepers, 0))
        syscall(SYS_futex, &machine->rings, FUTEX_WAKE, INT_MAX, NULL, NULL, 0);
}

void await_bell(uint32_t rings_heard, uint64_t nanoseconds) {
    for (const uint64_t start = now(); now() - start < 5 * MICROSECOND;) {
        if (machine->rings != rings_heard)
            return;
    }
    machine->has_sleepers = 1;
    syscall(SYS_futex, &machine->rings, FUTEX_WAIT, rings_heard, &(struct timespec){0, (long)nanoseconds},
            NULL, 0);
}
