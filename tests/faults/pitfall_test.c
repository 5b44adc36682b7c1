/* Surroundings in which libraries of this kind are known to fail. */
#include <errno.h>
#include <fcntl.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sched.h>
#include <signal.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mount.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include "api/comm.h"
#include "faults/workload.h"
#include "link/wire_parts.h"
#include "support/ranks.h"

static void write_file(const char *path, const char *text) {
    const int fd = open(path, O_WRONLY | O_CREAT | O_CLOEXEC, 0600);
    CHECK(fd >= 0 && write(fd, text, strlen(text)) > 0 && close(fd) == 0);
}

/* Gives this case mounts of its own, and the right to make more namespaces. */
static void enter_container(void) {
    const struct cq_phrase user = cq_phrase("0 %u 1", geteuid());
    const struct cq_phrase group = cq_phrase("0 %u 1", getegid());
    if (unshare(CLONE_NEWNS) != 0) {
        if (unshare(CLONE_NEWNS | CLONE_NEWUSER) != 0)
            skip("this user cannot make namespaces");
        write_file("/proc/self/uid_map", user.text);
        write_file("/proc/self/setgroups", "deny");
        write_file("/proc/self/gid_map", group.text);
    }
    CHECK(mount(NULL, "/", NULL, MS_REC | MS_PRIVATE, NULL) == 0);
}

static void cover(const char *folder) {
    CHECK(mount("none", folder, "tmpfs", 0, "size=1M") == 0);
}

static void work(struct rank *self) {
    OK(run_workload(self->comm, (struct workload){7, 150, -1, -1}));
}

static void fill_a_window(struct rank *self) {
    cliq_win *win;
    OK(cliq_win_create(self->comm, 16 * MIB, CLIQ_HOST, NULL, &win));
    char *own = memset(cliq_win_ptr(win, self->rank), 1, 16 * MIB);
    OK(cliq_allreduce(self->comm, own, own, 16 * MIB, CLIQ_U8, CLIQ_SUM, CLIQ_NOW));
    CHECK(own[0] == self->size && own[16 * MIB - 1] == self->size);
    OK(cliq_win_free(win));
    work(self);
}

TEST(dev_shm_has_one_megabyte) {
    enter_container();
    cover("/dev/shm");
    RUN(3, fill_a_window);
}

static void work_for_ever(struct rank *self) {
    if (cliq_comm_create(&self->id, self->rank, self->size, NULL, &self->comm) == CLIQ_OK)
        run_workload(self->comm, (struct workload){8, INT32_MAX, -1, -1});
    pause();
}

TEST(no_file_is_left_when_every_rank_is_killed) {
    static const char *const folders[] = {"/dev/shm", "/tmp", "/run", "/var/tmp"};
    enter_container();
    for (size_t i = 0; i < COUNT_OF(folders); i++)
        cover(folders[i]);
    CHECK(chdir("/tmp") == 0);
    for (uint64_t trial = 0, state = 1; trial < 30; trial++) {
        pid_t pids[3];
        cliq_id id;
        OK(cliq_id_create(NULL, &id));
        for (int rank = 0; rank < 3; rank++) {
            CHECK((pids[rank] = fork()) >= 0);
            if (pids[rank] == 0)
                work_for_ever(&(struct rank){rank, 3, id});
        }
        sleep_for(1e-6 * (double)random_below(&state, 10000));
        for (int rank = 0; rank < 3; rank++)
            CHECK(kill(pids[rank], SIGKILL) == 0 && waitpid(pids[rank], NULL, 0) == pids[rank]);
    }
    for (size_t i = 0; i < COUNT_OF(folders); i++)
        CHECK_THAT(count_entries(folders[i]) == 0, "%s is not empty", folders[i]);
}

/* Every rank becomes process 1. */
static void work_as_init(struct rank *self) {
    int status;
    CHECK(unshare(CLONE_NEWPID) == 0);
    const pid_t inner = fork();
    if (inner != 0) {
        CHECK(waitpid(inner, &status, 0) == inner);
        _exit(status != 0);
    }
    CHECK(getpid() == 1);
    OK(cliq_comm_create(&self->id, self->rank, self->size, NULL, &self->comm));
    CHECK(!self->comm->host.remote.is_usable);
    work(self);
    if (self->rank != 1)
        EXPECT(cliq_barrier(self->comm, CLIQ_NOW), CLIQ_ERR_PEER, "rank 1 died");
    OK(self->rank == 1 ? CLIQ_OK : cliq_comm_shrink(self->comm, NULL, 0, NULL, &self->comm));
    CHECK(self->rank == 1 || cliq_size(self->comm) == 2);
    _exit(EXIT_SUCCESS);
}

TEST(ranks_are_in_different_pid_namespaces) {
    enter_container();
    RUN(3, work_as_init, .by_hand = true);
}

static void deny_other_processes(struct rank *self) {
    struct sock_filter rules[] = {BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
                                  BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_process_vm_readv, 2, 0),
                                  BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_process_vm_writev, 1, 0),
                                  BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_pidfd_getfd, 0, 1),
                                  BPF_STMT(BPF_RET | BPF_K, *(uint32_t *)self->data),
                                  BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW)};
    CHECK(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0 &&
          prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){COUNT_OF(rules), rules}) == 0);
}

static void reach_private_memory(struct rank *self) {
    const int next = (self->rank + 1) % self->size;
    int words[2] = {self->rank, -1};
    int fetched = -1;
    cliq_win *win;
    OK(cliq_win_register(self->comm, words, sizeof words, NULL, &win));
    OK(cliq_get(win, &fetched, sizeof fetched, next, 0, CLIQ_NOW));
    OK(cliq_put(win, &fetched, sizeof fetched, next, sizeof *words, CLIQ_NOW));
    OK(cliq_barrier(self->comm, CLIQ_NOW));
    CHECK(fetched == next && words[1] == self->rank);
    OK(cliq_win_free(win));
    work(self);
}

TEST(seccomp_denies_other_processes_memory_and_descriptors) {
    RUN(3, reach_private_memory, .before = deny_other_processes,
        .data = &(uint32_t){SECCOMP_RET_ERRNO | EPERM});
    RUN(3, reach_private_memory, .before = deny_other_processes,
        .data = &(uint32_t){SECCOMP_RET_KILL_PROCESS});
}

/* ---- Counters ---- */

static void age_ring(struct cq_ring *ring, uint64_t count, bool is_writer) {
    ring->cells_done = ring->cells_read = ring->data_done = ring->data_read = count;
    for (uint64_t cell = count - ring->cell_count; is_writer && cell < count; cell++)
        ring->cells[cell % ring->cell_count].stamp = (uint32_t)cell + 1;
    if (is_writer)
        ring->read->cells = ring->read->data = count;
}

/* Sets the counters as if about `count` of everything had been done. */
static void age(cliq_comm *comm, uint64_t count) {
    struct cq_group *group = &comm->group;
    struct cq_member *own = cq_member(group, group->rank);
    group->step += count;
    group->diary->collectives.count += count;
    comm->host.trays_passed += count;
    own->bell.word += (uint32_t)count;
    group->board->bell.word += group->rank == 0 ? (uint32_t)count : 0;
    for (int rank = 0; comm->messages.channels && rank < group->size; rank++) {
        struct cq_channel *channel = &comm->messages.channels[rank];
        channel->next_id = (uint32_t)count;
        age_ring(&channel->out, count, true);
        age_ring(&channel->in, count, false);
        own->letters_sent[CQ_LIBRARY_CHANNEL][rank] += (uint32_t)count;
        own->letters_taken[CQ_LIBRARY_CHANNEL][rank] += (uint32_t)count;
    }
    struct cq_wire *wire = comm->messages.wire;
    if (!wire)
        return;
    pthread_mutex_lock(&wire->lock);
    wire->call_number += (uint32_t)count;
    for (struct cq_peer *peer = wire->peers; peer; peer = peer->next)
        peer->next_id += (uint32_t)count;
    pthread_mutex_unlock(&wire->lock);
}

static void work_when_old(struct rank *self) {
    cliq_comm *aside;
    OK(cliq_comm_dup(self->comm, NULL, &aside));
    OK(cliq_barrier(aside, CLIQ_NOW));
    age(self->comm, *(uint64_t *)self->data);
    OK(cliq_barrier(aside, CLIQ_NOW));
    OK(run_workload(self->comm, (struct workload){9, 300, -1, -1}));
    OK(cliq_comm_free(aside));
}

TEST(counters_pass_two_to_the_31_and_32) {
    for (int way = 0; way < 4; way++) {
        setenv("CLIQ_LINKS", way < 2 ? "shm" : "tcp", 1);
        RUN(2 + way % 2, work_when_old, .data = &(uint64_t){(UINT64_C(1) << (31 + way % 2)) - 16});
    }
}

/* ---- Too few processors ---- */

static void wait_cheaply(struct rank *self) {
    const double spent = processor_seconds();
    sleep_for(self->rank == 0 ? 0.6 : 0);
    OK(cliq_barrier(self->comm, CLIQ_NOW));
    CHECK(processor_seconds() - spent < 0.2);
}

TEST(under_a_quota_waits_sleep_whatever_the_setting) {
    enter_container();
    cover("/sys/fs/cgroup");
    write_file("/sys/fs/cgroup/cpu.max", "100000 100000\n");
    setenv("CLIQ_SPIN", "10s", 1);
    RUN(2, wait_cheaply);
}

/* Ranks that spun away their time slices would each use seconds for this. */
static void take_turns(struct rank *self) {
    const double spent = processor_seconds();
    CHECK(self->comm->group.spins == 0);
    for (int i = 0; i < 500; i++)
        OK(cliq_barrier(self->comm, CLIQ_NOW));
    CHECK(processor_seconds() - spent < 0.7);
    wait_cheaply(self);
}

TEST(more_ranks_than_processors_yield_and_then_sleep) {
    keep_to_one_processor();
    RUN(8, take_turns);
}
