#include "support/ranks.h"

#include <fcntl.h>
#include <glob.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

struct seat {
    const struct job *job;
    struct rank rank;
    pthread_t thread;
    pid_t pid;
    atomic_int *created; /* shared by the ranks */
};

const char *rank_text(int rank) {
    static _Thread_local char text[32];
    snprintf(text, sizeof text, "rank %d", rank);
    return text;
}

static bool is_stopped(pid_t pid) {
    char text[512];
    glob_t threads;
    bool are_all = true;
    snprintf(text, sizeof text, "/proc/%d/task/*/stat", pid);
    CHECK(glob(text, 0, NULL, &threads) == 0);
    for (size_t i = 0; i < threads.gl_pathc; i++) {
        FILE *file = fopen(threads.gl_pathv[i], "re");
        are_all &= file && fgets(text, sizeof text, file) && strstr(text, ") T ");
        if (file)
            fclose(file);
    }
    globfree(&threads);
    return are_all;
}

void await_stop(pid_t pid) {
    for (const double start = seconds_now(); !is_stopped(pid); sleep_for(0.001))
        CHECK(seconds_now() - start < 60);
}

int host_of(int rank, int size) {
    const char *layout = getenv("TEST_HOSTS");
    if (!layout)
        return 0;
    return strstr(layout, "halves")       ? 2 * rank / size
           : strstr(layout, "last-apart") ? rank == size - 1
                                          : rank % 3;
}

void move_to_host(int host) {
    char path[32];
    /* Soft-RoCE serves one network namespace only, but ranks of different users count as being apart too. */
    if (strstr(getenv("TEST_HOSTS"), "by-user")) { /* NOLINT(clang-analyzer-core.NonNullParamChecker) */
        CHECK(syscall(SYS_setresuid, -1, host, -1) == 0);
        return;
    }
    snprintf(path, sizeof path, "/run/netns/host%d", host);
    const int network = open(path, O_RDONLY | O_CLOEXEC);
    CHECK(network >= 0 && setns(network, CLONE_NEWNET) == 0 && close(network) == 0);
}

static void *be_rank(void *argument) {
    struct seat *seat = argument;
    struct rank *rank = &seat->rank;
    const cliq_options options = {sizeof options, .timeout = seat->job->timeout};
    if (getenv("TEST_HOSTS"))
        move_to_host(host_of(rank->rank, rank->size));
    if (seat->job->before)
        seat->job->before(rank);
    if (!seat->job->by_hand) {
        OK(cliq_comm_create(&rank->id, rank->rank, rank->size, &options, &rank->comm));
        /* Over TCP, a fault that the body causes could overtake a slower rank's set-up. */
        const double start = seconds_now();
        for (++*seat->created; uses_network() && *seat->created < rank->size; sleep_for(0.001))
            CHECK(seconds_now() - start < 60);
    }
    seat->job->body(rank);
    OK(cliq_comm_free(rank->comm));
    return NULL;
}

static void run_processes(const struct job *job, struct seat *seats) {
    fflush(NULL);
    for (int rank = 0; rank < job->size; rank++) {
        CHECK((seats[rank].pid = fork()) >= 0);
        if (seats[rank].pid == 0) {
            prctl(PR_SET_PDEATHSIG, SIGKILL);
            be_rank(&seats[rank]);
            exit(EXIT_SUCCESS);
        }
    }
    for (uint64_t are_victims = 0; are_victims <= 1; are_victims++) {
        for (int rank = 0; rank < job->size; rank++) {
            int status;
            if ((rank < 64 && job->victims >> rank & 1) != are_victims)
                continue;
            if (are_victims)
                kill(seats[rank].pid, SIGKILL);
            CHECK(waitpid(seats[rank].pid, &status, 0) == seats[rank].pid);
            CHECK_THAT(are_victims ? WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL : status == 0,
                       "rank %d of %d ended with wait status %#x", rank, job->size, (unsigned)status);
        }
    }
}

/* The rendezvous has a thread, and forking beside one can deadlock a sanitizer's allocator. So it gets a
 * process, which lasts as long as the test case. */
static void make_id_for_hosts(cliq_id *id) {
    int ends[2];
    CHECK(pipe(ends) == 0);
    fflush(NULL);
    const pid_t maker = fork();
    if (maker == 0) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        OK(cliq_id_create(&(cliq_options){sizeof(cliq_options), .flags = CLIQ_ACROSS_HOSTS}, id));
        CHECK(write(ends[1], id, sizeof *id) == sizeof *id);
        pause();
        _exit(EXIT_SUCCESS);
    }
    CHECK(maker > 0 && close(ends[1]) == 0 && read(ends[0], id, sizeof *id) == sizeof *id &&
          close(ends[0]) == 0);
}

void run_job(struct job job) {
    struct seat seats[2 * CLIQ_MAX_HOST_RANKS];
    cliq_id id;
    if (getenv("TEST_HOSTS"))
        make_id_for_hosts(&id);
    else
        OK(cliq_id_create(NULL, &id));
    static atomic_int *created;
    created = created ? created : allocate_shared(sizeof *created);
    *created = 0;
    for (int rank = 0; rank < job.size; rank++)
        seats[rank] = (struct seat){&job, {rank, job.size, id, NULL, job.data}, .created = created};
    if (!job.threads) {
        run_processes(&job, seats);
        return;
    }
    for (int rank = 0; rank < job.size; rank++)
        CHECK(pthread_create(&seats[rank].thread, NULL, be_rank, &seats[rank]) == 0);
    for (int rank = 0; rank < job.size; rank++)
        CHECK(pthread_join(seats[rank].thread, NULL) == 0);
}
