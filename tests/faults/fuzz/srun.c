#include "boot/launchers/srun.c" /* NOLINT(bugprone-suspicious-include) */

#include "fuzz.h"

/* A launcher's variables: a list of nodes, and a number. */
void fuzz_srun(struct input input) {
    static char variable[400];
    take(&input, stpcpy(variable, "SLURM_STEP_NODELIST="), 300);
    putenv(variable);
    MUST(!strpbrk(first_node().text, ",[]") && cq_variable_number("SLURM_STEP_NODELIST") >= -1);
    unsetenv("SLURM_STEP_NODELIST");
}
