/* The launcher is two processes: the one that the user sees, and a supervisor below it that starts the ranks.
 * Each adopts orphans and outlives the other, so killing either, even with SIGKILL, leaves nothing behind. */
#include "run/launch.h"

#include <dirent.h>
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/error.h"
#include "command.h"

static pid_t parent_of(const char *pid) {
    char line[512] = "";
    FILE *file = fopen(cq_phrase("/proc/%s/stat", pid).text, "re");
    if (!file)
        return 0;
    const size_t length = fread(line, 1, sizeof line - 1, file);
    fclose(file);
    const char *name_end = memrchr(line, ')', length);
    return name_end ? (pid_t)strtol(name_end + strlen(") S"), NULL, 10) : 0;
}

/* A child's id cannot be reused until it is reaped here, so this never hits a stranger. */
static int kill_children(void) {
    int killed = 0;
    DIR *processes = opendir("/proc");
    for (const struct dirent *entry; processes && (entry = readdir(processes));) {
        const pid_t pid = (pid_t)strtol(entry->d_name, NULL, 10);
        siginfo_t state;
        if (pid > 0 && parent_of(entry->d_name) == getpid() &&
            waitid(P_PID, (id_t)pid, &state, WEXITED | WNOHANG | WNOWAIT) == 0)
            killed += kill(pid, SIGKILL) == 0;
    }
    if (processes)
        closedir(processes);
    return killed;
}

void kill_descendants(void) {
    for (pid_t reaped; (reaped = waitpid(-1, NULL, WNOHANG)) >= 0;) {
        if (reaped > 0)
            continue;
        if (kill_children() == 0)
            return;
        waitpid(-1, NULL, 0);
    }
}

static sigset_t signals_to_handle(void) {
    static const int forwarded[] = {SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2};
    sigset_t handled;
    sigemptyset(&handled);
    sigaddset(&handled, SIGCHLD);
    sigaddset(&handled, SIGPIPE);
    sigaddset(&handled, SIGRTMIN);
    for (size_t i = 0; i < CQ_COUNT_OF(forwarded); i++) {
        struct sigaction action;
        sigaction(forwarded[i], NULL, &action);
        if (forwarded[i] != SIGHUP || action.sa_handler != SIG_IGN) /* as under nohup */
            sigaddset(&handled, forwarded[i]);
    }
    return handled;
}

int launch(const struct plan *plan) {
    const sigset_t handled = signals_to_handle();
    sigset_t original;
    signal(SIGCHLD, SIG_DFL);
    sigprocmask(SIG_BLOCK, &handled, &original);
    /* A shell that execs the launcher hands it its background jobs, and those are not ours to kill. */
    const bool had_children = waitid(P_ALL, 0, &(siginfo_t){0}, WEXITED | WNOHANG | WNOWAIT) == 0;
    prctl(PR_SET_CHILD_SUBREAPER, 1);

    const pid_t front = getpid();
    fflush(NULL);
    const pid_t supervisor = fork();
    if (supervisor < 0)
        quit(EXIT_FAILURE, "cannot start a process: %s", strerror(errno));
    if (supervisor == 0)
        exit(supervise(plan, front, &handled, &original));

    int status;
    while (waitpid(supervisor, &status, WNOHANG) != supervisor) {
        siginfo_t signal;
        if (sigwaitinfo(&handled, &signal) < 0 || signal.si_signo == SIGCHLD || signal.si_signo == SIGPIPE)
            continue;
        /* A key pressed at the terminal has reached the ranks already; that is told by the sign. */
        const bool is_from_key = signal.si_code == SI_KERNEL && signal.si_signo != SIGHUP;
        sigqueue(supervisor, SIGRTMIN, (union sigval){is_from_key ? -signal.si_signo : signal.si_signo});
    }
    if (WIFEXITED(status))
        return WEXITSTATUS(status);
    if (!had_children)
        kill_descendants();
    complain("the supervising process was killed by signal %d", WTERMSIG(status));
    return 128 + WTERMSIG(status);
}
