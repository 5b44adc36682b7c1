#include "base/shared.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/error.h"
#include "base/machine.h"

cliq_status cq_shared_create(const char *label, size_t bytes, int *fd) {
    /* Past either limit the kernel would not refuse, but kill: by SIGXFSZ, or for lack of memory. */
    struct rlimit file_size;
    if (getrlimit(RLIMIT_FSIZE, &file_size) == 0 && bytes > file_size.rlim_cur)
        return CQ_FAIL(CLIQ_ERR_LIMIT,
                       "%zu bytes of shared memory exceed the file size limit of %llu; raise it with "
                       "`ulimit -f`",
                       bytes, (unsigned long long)file_size.rlim_cur);
    const size_t available = bytes > 16 * CQ_MIB ? cq_memory_available() : SIZE_MAX;
    if (bytes > available)
        return CQ_FAIL(CLIQ_ERR_MEMORY, "all ranks together need %zu bytes of host memory, but %zu are free",
                       bytes, available);

    *fd = memfd_create(label, MFD_CLOEXEC | MFD_ALLOW_SEALING);
    if (*fd < 0)
        return cq_fail_system(errno, "create shared memory");
    if (ftruncate(*fd, (off_t)bytes) == 0 && fcntl(*fd, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW) == 0)
        return CLIQ_OK;
    const int error = errno;
    close(*fd);
    *fd = -1;
    return cq_fail_system(error, "size shared memory");
}

cliq_status cq_shared_map(int fd, size_t bytes, void **address) {
    struct stat file;
    if (fstat(fd, &file) != 0)
        return cq_fail_system(errno, "inspect shared memory");
    if ((size_t)file.st_size != bytes)
        return CQ_FAIL(CLIQ_ERR_MISMATCH, "shared memory has %lld bytes where %zu were expected",
                       (long long)file.st_size, bytes);
    void *mapped = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (mapped == MAP_FAILED)
        return cq_fail_system(errno, cq_phrase("map %zu bytes of shared memory", bytes).text);
    *address = mapped;
    return CLIQ_OK;
}

cliq_status cq_shared_commit(int fd, size_t offset, size_t bytes) {
    /* A signal undoes the call that it interrupts, so each is kept short enough to finish between two. */
    const size_t piece = 2 * CQ_MIB;
    for (size_t done = 0; done < bytes;) {
        if (fallocate(fd, 0, (off_t)(offset + done), (off_t)cq_min(piece, bytes - done)) == 0)
            done += piece;
        else if (errno != EINTR)
            return cq_fail_system(errno, cq_phrase("allocate %zu bytes of shared memory", bytes).text);
    }
    return CLIQ_OK;
}

void cq_shared_unmap(void *address, size_t bytes) {
    if (address)
        munmap(address, bytes);
}
