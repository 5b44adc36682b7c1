/* Preloaded into Slurm's daemons, which can be told to listen only on the address of the host's name. */
#include <stdio.h>
#include <unistd.h>

int gethostname(char *name, size_t len) {
    snprintf(name, len, "localhost");
    return 0;
}
