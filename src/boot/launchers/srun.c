/* Slurm's srun, unless it offers PMIx. */
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <spawn.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "boot/launchers/kind.h"

/* Slurm's own steps, such as salloc's shell, are numbered beyond INT_MAX. */
static bool applies(const struct cq_origin *marker) {
    (void)marker;
    return cq_variable_number("SLURM_STEP_ID") >= 0;
}

/* Of a list such as "rack[1-2]-node[07,09],spare". */
static struct cq_phrase first_node(void) {
    struct cq_phrase name = {""};
    size_t length = 0;
    const char *at = getenv("SLURM_STEP_NODELIST");
    for (bool is_in_range = false; at && *at && length + 1 < sizeof name.text; at++) {
        if (is_in_range && (*at == '-' || *at == ',') && !(at = strchr(at, ']')))
            break;
        if (*at == ',')
            break;
        if (*at == '[' || *at == ']')
            is_in_range = *at == '[';
        else
            name.text[length++] = *at;
    }
    return name;
}

static cliq_status find_seat(struct cq_seat *seat) {
    static const char *const identity[] = {"SLURM_CLUSTER_NAME",  "SLURM_JOB_ID",         "SLURM_STEP_ID",
                                           "SLURM_RESTART_COUNT", "SLURM_SRUN_COMM_PORT", NULL};
    CQ_TRY(cq_seat_from_variables(seat, "srun", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS"));
    if (cq_variable_number("SLURM_STEP_NUM_NODES") > 1)
        return cq_seat_at_host(
            "srun", identity, first_node().text,
            cq_variable_number("SLURM_NODEID") == 0 && cq_variable_number("SLURM_LOCALID") == 0, seat);
    cq_id_from_variables(identity, &seat->id);
    return CLIQ_OK;
}

static cliq_status start_silently(char *const *command, pid_t *child) {
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_addopen(&actions, STDOUT_FILENO, "/dev/null", O_WRONLY, 0);
    posix_spawn_file_actions_adddup2(&actions, STDOUT_FILENO, STDERR_FILENO);
    const int error = posix_spawnp(child, command[0], &actions, NULL, command, environ);
    posix_spawn_file_actions_destroy(&actions);
    return error ? cq_fail_system(error, cq_phrase("run %s", command[0]).text) : CLIQ_OK;
}

/* Slurm's protocol and library change with every release, while scancel stays the same. */
static cliq_status end_job(const struct cq_ending *ending) {
    (void)ending;
    const int job = cq_variable_number("SLURM_JOB_ID");
    if (job < 0)
        return CQ_FAIL(CLIQ_ERR_ARGUMENT, "SLURM_JOB_ID does not name a job; leave it to srun");
    struct cq_phrase step = cq_phrase("%d.%d", job, cq_variable_number("SLURM_STEP_ID"));
    pid_t child;
    CQ_TRY(start_silently((char *[]){"scancel", step.text, NULL}, &child));

    int status = 0; /* stays so if the program reaps the child first */
    for (const uint64_t deadline = cq_deadline(CQ_LAUNCHER_PATIENCE);
         waitpid(child, &status, WNOHANG) == 0;) {
        if (cq_now() >= deadline)
            kill(child, SIGKILL);
        cq_nap(10 * CQ_MILLISECOND);
    }
    return status == 0 ? CLIQ_OK : CQ_FAIL(CLIQ_ERR_SYSTEM, "`scancel %s` failed", step.text);
}

const struct cq_launcher cq_srun = {"SLURM_STEP_NUM_TASKS", {"SLURM_LOCALID"}, applies, find_seat, end_job};
