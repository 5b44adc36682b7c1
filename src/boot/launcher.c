#include "boot/launcher.h"

#include <errno.h>
#include <limits.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "boot/launchers/kind.h"

/* The distance of a launcher whose marker this process did not start with. */
enum { FARTHEST = INT_MAX - 1 };

struct choice {
    const struct cq_launcher *launcher; /* NULL if there is none */
    int distance;
};

/* A batch script and salloc's shell inherit the variables of whoever asked for them, and are nobody's rank.
 */
static bool is_left_over(const struct cq_origin *origin) {
    return cq_came_through_slurm(origin) &&
           (strstr(origin->title, ".batch]") || strstr(origin->title, ".interactive]"));
}

static struct choice choose_nearest(void) {
    /* Where the process tree does not tell, the earlier is the likelier to run inside the later. */
    static const struct cq_launcher *const launchers[] = {&cq_cliq_run, &cq_torchrun, &cq_pmix, &cq_pmi,
                                                          &cq_srun};
    struct choice choice = {NULL, INT_MAX};
    for (size_t i = 0; i < CQ_COUNT_OF(launchers); i++) {
        const struct cq_launcher *launcher = launchers[i];
        if (!getenv(launcher->marker))
            continue;
        const struct cq_origin origin = cq_origin_of(launcher->marker);
        if (is_left_over(&origin) || !launcher->applies(&origin))
            continue;
        /* MPI_Init sets PMIx's variables in a process that no mpirun started. */
        const int distance = origin.heirs > 0 ? origin.heirs : FARTHEST;
        if (distance < choice.distance)
            choice = (struct choice){launcher, distance};
    }
    return choice;
}

/* Each of several processes taking itself for the whole job would be a silently wrong answer. */
static cliq_status refuse_strangers(const struct choice *choice) {
    static const struct {
        const char *variable;
        int least; /* the lowest value that shows other ranks */
        const char *launcher;
        const char *remedy;
    } signs[] = {
        {"OMPI_COMM_WORLD_SIZE", 2, "Open MPI's mpirun without PMIx", "pass on the PMIX_ variables"},
        {"PMI_ID", 0, "mpirun with a PMI port", "leave out -pmi-port"},
        {"PMI_SIZE", 2, "a PMI launcher without PMI_FD", "use MPICH's mpirun"},
        {"WORLD_SIZE", 2, "a launcher like torchrun", "use torchrun itself"},
        {"MV2_COMM_WORLD_SIZE", 2, "MVAPICH's mpirun_rsh", "use its mpiexec"},
        {"PALS_RANKID", 0, "PALS without PMIx", "give it --pmi=pmix"},
    };
    for (size_t i = 0; i < CQ_COUNT_OF(signs); i++) {
        if (cq_variable_number(signs[i].variable) < signs[i].least)
            continue;
        const struct cq_origin origin = cq_origin_of(signs[i].variable);
        const bool is_nearer =
            !choice->launcher || (origin.heirs < choice->distance && choice->distance < FARTHEST);
        if (is_nearer && !is_left_over(&origin))
            return CQ_FAIL(CLIQ_ERR_UNSUPPORTED,
                           "%s shows %s, which cliq cannot use; %s, or use `cliq run`, cliq_comm_adopt or "
                           "cliq_comm_create",
                           signs[i].variable, signs[i].launcher, signs[i].remedy);
    }
    return CLIQ_OK;
}

cliq_status cq_launcher_find_seat(struct cq_seat *seat) {
    if (!cq_setting_text(CQ_SET_JOB) && (cq_setting_text(CQ_SET_RANK) || cq_setting_text(CQ_SET_SIZE)))
        return cq_cliq_run.find_seat(seat); /* which explains the mistake */
    const struct choice choice = choose_nearest();
    seat->rank = 0;
    seat->size = 1;
    CQ_TRY(choice.launcher ? choice.launcher->find_seat(seat) : cq_id_random(&seat->id));
    return seat->size == 1 ? refuse_strangers(&choice) : CLIQ_OK;
}

int cq_launcher_local_rank(void) {
    const struct cq_launcher *launcher = choose_nearest().launcher;
    for (size_t i = 0; launcher && i < CQ_COUNT_OF(launcher->local_ranks) && launcher->local_ranks[i]; i++) {
        const int rank = cq_variable_number(launcher->local_ranks[i]);
        if (rank >= 0)
            return rank;
    }
    return 0;
}

bool cq_launcher_gives_grace(void) {
    return choose_nearest().launcher == &cq_cliq_run;
}

cliq_status cq_launcher_end_job(int code, const char *message) {
    const struct cq_launcher *launcher = choose_nearest().launcher;
    if (launcher)
        return launcher->end_job(&(struct cq_ending){code, message});
    const pid_t parent = getppid();
    if (parent <= 1) /* an orphan's parent is init, which is no part of the job */
        return CQ_FAIL(CLIQ_ERR_UNSUPPORTED, "this process has neither a launcher nor a parent");
    return kill(parent, SIGTERM) == 0 ? CLIQ_OK : cq_fail_system(errno, "signal the parent process");
}
