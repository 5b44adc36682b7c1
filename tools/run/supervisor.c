#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/signalfd.h>
#include <sys/wait.h>
#include <unistd.h>

#include "boot/job.h"
#include "command.h"
#include "run/binding.h"
#include "run/drop_in.h"
#include "run/launch.h"
#include "run/relay.h"

enum { NOBODY = -1, EXIT_CANNOT_RUN = 126, EXIT_NOT_FOUND = 127 };

struct rank {
    pid_t pid; /* 0 unless it is running */
    int status;
    bool has_failed;
    struct relay output[2];
};

struct job {
    const struct plan *plan;
    struct cq_id id;
    int desk;
    int running;
    int first_failed; /* in the order of reaping */
    int went_first;   /* according to its peers, before any failure was reaped */
    int aborter;      /* the first rank that asked to end the job */
    int abort_code;
    int stopping_signal;
    uint64_t kill_at;
    cq_ranks killed;
    struct rank rank[CQ_MAX_RANKS];
};

/* ---- Starting ---- */

static void become_rank(const struct job *job, int rank, const cpu_set_t *processors, const int outputs[2],
                        const sigset_t *mask) {
    const struct plan *plan = job->plan;
    if (processors)
        sched_setaffinity(0, sizeof *processors, processors);
    const int input = rank > 0 ? open("/dev/null", O_RDONLY | O_CLOEXEC) : CQ_NO_FD;
    if (input != CQ_NO_FD)
        dup2(input, STDIN_FILENO);
    for (int i = 0; plan->prefix && i < 2; i++)
        dup2(outputs[i], STDOUT_FILENO + i);
    setenv(cq_setting_rules[CQ_SET_JOB].name, cq_id_to_text(&job->id).text, 1);
    setenv(cq_setting_rules[CQ_SET_RANK].name, cq_phrase("%d", rank).text, 1);
    setenv(cq_setting_rules[CQ_SET_SIZE].name, cq_phrase("%d", plan->ranks).text, 1);
    if (plan->has_torch_variables)
        set_torch_ranks(rank, plan->ranks);
    sigprocmask(SIG_SETMASK, mask, NULL);
    execvp(plan->program, plan->arguments);
}

/* Returns 0, or the errno value that kept the rank from starting. */
static int start_rank(struct job *job, int rank, const cpu_set_t *processors, const sigset_t *mask) {
    int ends[2];
    int outputs[2] = {CQ_NO_FD, CQ_NO_FD};
    for (int i = 0; job->plan->prefix && i < 2; i++) {
        if (pipe2(ends, O_CLOEXEC) != 0 || fcntl(ends[0], F_SETFL, O_NONBLOCK) != 0)
            return errno;
        job->rank[rank].output[i].from = ends[0];
        outputs[i] = ends[1];
    }
    if (pipe2(ends, O_CLOEXEC) != 0) /* a successful exec closes it; a failed one is reported through it */
        return errno;

    const pid_t supervisor = getpid();
    const pid_t pid = fork();
    int error = pid < 0 ? errno : 0;
    if (pid == 0) {
        if (prctl(PR_SET_PDEATHSIG, SIGKILL) == 0 && getppid() == supervisor)
            become_rank(job, rank, processors, outputs, mask);
        error = errno;
        _exit(write(ends[1], &error, sizeof error) < 0 ? EXIT_FAILURE : EXIT_CANNOT_RUN);
    }
    cq_close(&ends[1]);
    cq_close(&outputs[0]);
    cq_close(&outputs[1]);
    if (pid > 0 && read(ends[0], &error, sizeof error) == 0) {
        job->rank[rank].pid = pid;
        job->running++;
    }
    cq_close(&ends[0]);
    return error;
}

static void start_ranks(struct job *job, const sigset_t *mask) {
    const struct plan *plan = job->plan;
    cpu_set_t processors[CQ_MAX_RANKS];
    const bool binds = plan->bind && deal_processors(plan->ranks, processors);
    for (int rank = 0; rank < plan->ranks; rank++) {
        for (int i = 0; i < 2; i++)
            job->rank[rank].output[i] =
                (struct relay){.from = CQ_NO_FD, .to = STDOUT_FILENO + i, .rank = rank};
        const int error = start_rank(job, rank, binds ? &processors[rank] : NULL, mask);
        if (error) {
            kill_descendants();
            quit(error == ENOENT ? EXIT_NOT_FOUND : EXIT_CANNOT_RUN, "cannot start %s as rank %d: %s",
                 plan->program, rank, strerror(error));
        }
    }
}

/* ---- Watching ---- */

static void start_grace(struct job *job) {
    job->kill_at = cq_min(job->kill_at, cq_deadline(job->plan->grace));
}

static cq_ranks signal_ranks(const struct job *job, int signal) {
    cq_ranks reached = 0;
    for (int rank = 0; rank < job->plan->ranks; rank++) {
        if (job->rank[rank].pid > 0 && kill(job->rank[rank].pid, signal) == 0)
            reached |= cq_rank_bit(rank);
    }
    return reached;
}

static struct cq_phrase ending_phrase(int status) {
    if (WIFEXITED(status))
        return cq_phrase("exited with status %d", WEXITSTATUS(status));
    return cq_phrase("was killed by signal %d (SIG%s, %s)", WTERMSIG(status),
                     sigabbrev_np(WTERMSIG(status)) ? sigabbrev_np(WTERMSIG(status)) : "RT",
                     strsignal(WTERMSIG(status)));
}

static void read_notice(struct job *job, int connection) {
    const int patience_ms = 100; /* it is sent straight after connecting */
    struct cq_notice notice;
    size_t bytes;
    poll(&(struct pollfd){connection, POLLIN, 0}, 1, patience_ms);
    if (cq_socket_receive(connection, &(struct iovec){&notice, sizeof notice}, 1, &bytes, NULL) != CLIQ_OK ||
        bytes != sizeof notice || !cq_tokens_equal(&notice.token, &job->id.token) || notice.rank < 0 ||
        notice.rank >= job->plan->ranks)
        return;
    if (notice.kind == CQ_WENT_FIRST && job->went_first == NOBODY && job->first_failed == NOBODY)
        job->went_first = notice.rank;
    if (notice.kind == CQ_ABORTED_JOB && job->aborter == NOBODY) {
        job->aborter = notice.rank;
        job->abort_code = notice.code;
        start_grace(job);
    }
}

static void read_notices(struct job *job) {
    for (int connection; cq_socket_accept(job->desk, &connection) == CLIQ_OK; cq_close(&connection))
        read_notice(job, connection);
}

static void note_ending(struct job *job, int rank, int status) {
    struct rank *ended = &job->rank[rank];
    ended->pid = 0;
    ended->status = status;
    job->running--;
    const struct cq_socket_name tombstone = cq_job_tombstone(&job->id, rank);
    cq_socket_listen(&tombstone, &(int){0}); /* stands until the supervisor exits */

    ended->has_failed = status != 0 && !(job->killed & cq_rank_bit(rank));
    if (!ended->has_failed)
        return;
    read_notices(job);
    if (job->first_failed == NOBODY)
        job->first_failed = rank;
    if (!job->plan->keep_going)
        start_grace(job);
    else if (job->running > 0 && !job->stopping_signal && job->aborter == NOBODY)
        complain("rank %d %s; the others go on", rank, ending_phrase(status).text);
}

static void reap(struct job *job) {
    int status;
    for (pid_t pid; (pid = waitpid(-1, &status, WNOHANG)) > 0;) {
        for (int rank = 0; rank < job->plan->ranks; rank++) {
            if (job->rank[rank].pid == pid)
                note_ending(job, rank, status);
        }
    }
}

/* Only the front process's word counts, since signals to the process group reach it too. */
static void read_signals(struct job *job, int signals) {
    for (struct signalfd_siginfo info; read(signals, &info, sizeof info) == sizeof info;) {
        if ((int)info.ssi_signo != SIGRTMIN || info.ssi_code != SI_QUEUE)
            continue;
        const int signal = abs(info.ssi_int);
        if (info.ssi_int > 0)
            signal_ranks(job, signal);
        if (signal != SIGUSR1 && signal != SIGUSR2) {
            job->stopping_signal = signal;
            start_grace(job);
        }
    }
}

static void await_news(struct job *job, int signals) {
    struct pollfd watched[2 + 2 * CQ_MAX_RANKS] = {{signals, POLLIN, 0}, {job->desk, POLLIN, 0}};
    const int relays = job->plan->prefix ? 2 * job->plan->ranks : 0;
    for (int i = 0; i < relays; i++)
        watched[2 + i] = (struct pollfd){job->rank[i / 2].output[i % 2].from, POLLIN, 0};
    const struct timespec span = cq_timespec(job->kill_at - cq_min(job->kill_at, cq_now()));
    ppoll(watched, 2 + (nfds_t)relays, job->kill_at == CQ_NEVER ? NULL : &span, NULL);
    for (int i = 0; i < relays; i++) {
        if (watched[2 + i].revents)
            relay_pump(&job->rank[i / 2].output[i % 2]);
    }
}

static int conclude(const struct job *job) {
    const bool peers_know_better = job->went_first != NOBODY && job->rank[job->went_first].has_failed;
    const int first = peers_know_better ? job->went_first : job->first_failed;
    /* Ranks that an abort has reached may exit before its notice arrives, so their order says nothing. */
    if (job->aborter != NOBODY)
        complain("rank %d aborted the job with code %d", job->aborter, job->abort_code);
    if (first != NOBODY && (job->aborter == NOBODY || peers_know_better))
        complain("rank %d failed first: it %s", first, ending_phrase(job->rank[first].status).text);
    if (job->killed)
        complain("killed %s, still running %g s later", cq_ranks_phrase(job->killed).text,
                 cq_seconds(job->plan->grace));
    if (job->aborter != NOBODY)
        return cq_job_exit_status(job->abort_code);
    if (first == NOBODY)
        return job->killed ? 128 + job->stopping_signal : EXIT_SUCCESS;
    const int status = job->rank[first].status;
    return WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
}

int supervise(const struct plan *plan, pid_t front, const sigset_t *handled, const sigset_t *original) {
    static struct job job = {
        .first_failed = NOBODY, .went_first = NOBODY, .aborter = NOBODY, .kill_at = CQ_NEVER};
    job.plan = plan;
    prctl(PR_SET_CHILD_SUBREAPER, 1);
    prctl(PR_SET_PDEATHSIG, SIGCHLD); /* any handled signal wakes the loop */
    const int signals = signalfd(-1, handled, SFD_CLOEXEC | SFD_NONBLOCK);
    if (signals < 0)
        quit(EXIT_FAILURE, "cannot watch for signals: %s", strerror(errno));
    if (cq_id_random(&job.id) != CLIQ_OK)
        quit(EXIT_FAILURE, "%s", cq_error());
    const struct cq_socket_name desk = cq_job_desk(&job.id);
    if (cq_socket_listen(&desk, &job.desk) != CLIQ_OK)
        quit(EXIT_FAILURE, "%s", cq_error());

    start_ranks(&job, original);
    while (job.running > 0 && getppid() == front) {
        await_news(&job, signals);
        read_signals(&job, signals);
        read_notices(&job);
        reap(&job);
        if (cq_now() >= job.kill_at) {
            job.killed = signal_ranks(&job, SIGKILL);
            job.kill_at = CQ_NEVER;
        }
    }
    read_notices(&job);
    kill_descendants();
    for (int i = 0; i < 2 * plan->ranks; i++)
        relay_finish(&job.rank[i / 2].output[i % 2]);
    return conclude(&job);
}
