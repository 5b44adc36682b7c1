/* Windows in NVSHMEM's heap. With a real GPU this takes the real library; on the stand-in, a model of it. */
#include <dlfcn.h>
#include <limits.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#include "cliq_device.h"
#include "gpu/support.h"

#define SONAME "libnvshmem_host.so.3"
/* Declares `name` as the library's function of that name. */
#define IMPORT(result, name, ...)                                                                            \
    result (*name)(__VA_ARGS__); /* NOLINT(bugprone-macro-parentheses): a declaration */                     \
    CHECK((*(void **)&(name) = dlsym(load_nvshmem(), #name)))

static char path[PATH_MAX];

static bool is_on_loader_path(void) {
    int status;
    const pid_t child = fork();
    CHECK(child >= 0);
    if (child == 0)
        _exit(dlopen(SONAME, RTLD_LAZY) == NULL);
    CHECK(waitpid(child, &status, 0) == child);
    return status == 0;
}

static void need_nvshmem(void) {
    need_gpu();
#ifdef STAND_IN
    strcpy(path, "$ORIGIN/../nvshmem_model/" SONAME);
#else
    strcpy(path, SONAME);
    if (!is_on_loader_path()) {
        /* NOLINTNEXTLINE(cert-env33-c,bugprone-command-processor): a fixed command */
        FILE *python = popen("python3 -c 'import nvidia.nvshmem as n; "
                             "print(list(n.__path__)[0] + \"/lib/" SONAME "\", end=\"\")' 2>/dev/null",
                             "r");
        CHECK(python);
        const bool was_found = fgets(path, sizeof path, python);
        if (pclose(python) != 0 || !was_found)
            skip_for_gpu(SONAME " is neither on the loader's path nor in python3's nvidia.nvshmem package");
    }
#endif
    /* One host needs no network card, NCCL or fabric. Processes may share a GPU without MPS. */
    setenv("NVSHMEM_REMOTE_TRANSPORT", "none", 0);
    setenv("NVSHMEM_DISABLE_NCCL", "1", 0);
    setenv("NVSHMEM_DISABLE_MNNVL", "1", 0);
    setenv("NVSHMEM_DEBUG", "WARN", 0);
}

/* Once it is loaded from any folder, cliq finds it by name. */
static void *load_nvshmem(void) {
    void *library = dlopen(path, RTLD_NOW);
    CHECK_THAT(library, "%s", dlerror());
    return library;
}

static cliq_status create(cliq_comm *comm, size_t bytes, cliq_win **win) {
    return cliq_win_create(comm, bytes, CLIQ_DEVICE,
                           &(cliq_win_options){sizeof(cliq_win_options), CLIQ_WIN_NVSHMEM}, win);
}

static void check_pointers(const struct gpu_rank *g, const cliq_win *win, bool are_pes_reversed) {
    IMPORT(void *, nvshmem_ptr, const void *, int);
    IMPORT(void *, nvshmemx_mc_ptr, int, const void *);
    void *own = cliq_win_ptr(win, g->rank);
    for (int rank = 0; rank < g->size; rank++) {
        void *theirs = nvshmem_ptr(own, are_pes_reversed ? g->size - 1 - rank : rank);
        CHECK_THAT(theirs && (rank == g->rank || theirs == cliq_win_ptr(win, rank)),
                   "rank %d sees rank %d at %p, but NVSHMEM says %p", g->rank, rank, cliq_win_ptr(win, rank),
                   theirs);
    }
    CHECK(cliq_win_multicast(win) == nvshmemx_mc_ptr(0, own));
}

static void use_window(const struct gpu_rank *g, cliq_win *win) {
    const size_t count = cliq_win_size(win) / sizeof(int32_t);
    void *own = cliq_win_ptr(win, g->rank);
    check_filled(g, own, 0, count);
    OK(cliq_barrier(g->comm, CLIQ_NOW));
    fill(g, cliq_win_ptr(win, (g->rank + 1) % g->size), 1 + g->rank, count);
    OK(cliq_barrier(g->comm, CLIQ_NOW));
    check_filled(g, own, 1 + (g->rank + g->size - 1) % g->size, count);
    OK(queue_sum(g, own, own, count));
    OK(finish(g));
    check_filled(g, own, g->size * (g->size + 1) / 2, count);
}

static void use_heap(const struct gpu_rank *g, bool are_pes_reversed) {
    cliq_win *first;
    cliq_win *second;
    cliq_win *third;
    cliq_device device;
    OK(create(g->comm, MIB, &first));
    void *address = cliq_win_ptr(first, g->rank);
    check_pointers(g, first, are_pes_reversed);
    use_window(g, first);
    OK(cliq_win_get_device(first, &device));

    /* A block returns to the heap only once every rank has freed its window. */
    if (g->rank == 0)
        OK(cliq_win_free(first));
    OK(create(g->comm, MIB, &second));
    CHECK(cliq_win_ptr(second, g->rank) != address);
    if (g->rank != 0) {
        check_filled(g, cliq_win_ptr(first, 0), g->size * (g->size + 1) / 2, KIB);
        OK(cliq_win_free(first));
    }
    OK(cliq_win_free(second));
    OK(create(g->comm, MIB, &third));
    CHECK_THAT(cliq_win_ptr(third, g->rank) == address, "%p was not reused; got %p", address,
               cliq_win_ptr(third, g->rank));
    use_window(g, third);
    OK(cliq_win_free(third));

    cliq_comm *alone;
    OK(cliq_comm_split(g->comm, g->rank, 0, NULL, &alone));
    REFUSED(create(alone, MIB, &first), "2 PEs", "1 ranks");
    OK(cliq_comm_free(alone));
    OK(cliq_barrier(g->comm, CLIQ_NOW));
}

static void let_cliq_start(struct gpu_rank *g) {
    IMPORT(int, nvshmemx_init_status, void);
    CHECK(nvshmemx_init_status() == 0);
    use_heap(g, false);
    CHECK(nvshmemx_init_status() >= 2);
}

TEST(cliq_starts_nvshmem) {
    need_nvshmem();
    RUN_GPU(2, let_cliq_start);
}

static void start_first(struct gpu_rank *g) {
    IMPORT(int, nvshmemx_get_uniqueid, void *);
    IMPORT(int, nvshmemx_set_attr_uniqueid_args, int, int, const void *, void *);
    IMPORT(int, nvshmemx_hostlib_init_attr, unsigned, void *);
    IMPORT(void, nvshmemx_hostlib_finalize, void);
    /* Each struct starts with its version and size; the attributes hold two more. */
    int32_t id[32] = {1 << 16 | 128};
    uint64_t attributes[18] = {1 << 16 | 144, 0, 1 << 16 | 128, 1 << 16 | 24};
    const int pe = g->size - 1 - g->rank;
    if (pe == 0)
        CHECK(nvshmemx_get_uniqueid(id) == 0);
    OK(cliq_broadcast(g->comm, id, COUNT_OF(id), CLIQ_I32, g->size - 1, CLIQ_NOW));
    CHECK(nvshmemx_set_attr_uniqueid_args(pe, g->size, id, attributes) == 0);
    CHECK(nvshmemx_hostlib_init_attr(1 << 3, attributes) == 0);
    use_heap(g, true);
    nvshmemx_hostlib_finalize();
}

TEST(the_program_starts_nvshmem) {
    need_nvshmem();
    setenv("NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME", "lo", 0);
    RUN_GPU(2, start_first);
}

static void lack_the_library(struct gpu_rank *g) {
    cliq_win *win;
    if (g->is_thread)
        EXPECT(create(g->comm, 1, &win), CLIQ_ERR_UNSUPPORTED, "a process for each rank");
    else
        EXPECT(create(g->comm, 1, &win), CLIQ_ERR_UNSUPPORTED, "rank 0", SONAME, "LD_LIBRARY_PATH");
    CHECK(!win);
    OK(cliq_barrier(g->comm, CLIQ_NOW));
}

TEST(a_missing_library_is_named) {
    if (is_on_loader_path())
        skip_for_gpu(SONAME " is on the loader's path");
    RUN_GPU(2, lack_the_library);
}

/* These would end the process with the real library, or need no GPU to show. */
#ifdef STAND_IN

TEST(threads_are_refused) {
    RUN_GPU(2, lack_the_library, .threads = true);
}

static void fill_the_heap(struct gpu_rank *g) {
    cliq_win *win;
    load_nvshmem();
    EXPECT(create(g->comm, 1024 * MIB, &win), CLIQ_ERR_MEMORY, "NVSHMEM_SYMMETRIC_SIZE");
    OK(create(g->comm, 1, &win));
    OK(cliq_win_free(win));
}

TEST(a_full_heap_is_no_fault) {
    need_nvshmem();
    RUN_GPU(2, fill_the_heap);
}

static void die_inside(struct gpu_rank *g) {
    IMPORT(void, model_raise_in_align, int);
    cliq_win *win;
    cliq_comm *alone;
    OK(cliq_comm_split(g->comm, g->rank, 0, NULL, &alone));
    if (g->rank == 1)
        model_raise_in_align(SIGKILL);
    EXPECT(create(g->comm, 1, &win), CLIQ_ERR_PEER, "rank 1", "nvshmem_align");
    EXPECT(create(alone, 1, &win), CLIQ_ERR_UNSUPPORTED, "left there");
    OK(cliq_comm_free(alone));
}

TEST(a_death_inside_nvshmem_is_no_hang) {
    need_nvshmem();
    RUN_GPU(2, die_inside, .victims = 1 << 1);
}

#endif
