/* What a program can learn from its launcher before it has a communicator. */
#include "boot/launcher.h"

int cliq_launcher_local_rank(void) {
    return cq_launcher_local_rank();
}
