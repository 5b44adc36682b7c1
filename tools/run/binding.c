#include "run/binding.h"

#include <stdio.h>
#include <stdlib.h>

#include "base/error.h"

/* The lowest-numbered hardware thread of the same core. */
static int core_of(int processor) {
    char siblings[32];
    FILE *file =
        fopen(cq_phrase("/sys/devices/system/cpu/cpu%d/topology/thread_siblings_list", processor).text, "re");
    const bool is_known = file && fgets(siblings, sizeof siblings, file);
    if (file)
        fclose(file);
    const long first = is_known ? strtol(siblings, NULL, 10) : processor;
    return first >= 0 && first <= processor ? (int)first : processor;
}

bool deal_processors(int ranks, cpu_set_t *sets) {
    cpu_set_t allowed;
    if (sched_getaffinity(0, sizeof allowed, &allowed) != 0 || CPU_COUNT(&allowed) < ranks)
        return false;

    int core[CPU_SETSIZE];
    int position_of_core[CPU_SETSIZE] = {0}; /* counted from 1 */
    int cores = 0;
    for (size_t processor = 0; processor < CPU_SETSIZE; processor++) {
        if (CPU_ISSET(processor, &allowed) && !position_of_core[core[processor] = core_of((int)processor)])
            position_of_core[core[processor]] = ++cores;
    }

    const bool by_core = cores >= ranks;
    const int each = (by_core ? cores : CPU_COUNT(&allowed)) / ranks;
    for (int rank = 0; rank < ranks; rank++)
        CPU_ZERO(&sets[rank]);
    int threads = 0;
    for (size_t processor = 0; processor < CPU_SETSIZE; processor++) {
        if (!CPU_ISSET(processor, &allowed))
            continue;
        const int rank = (by_core ? position_of_core[core[processor]] - 1 : threads++) / each;
        if (rank < ranks)
            CPU_SET(processor, &sets[rank]);
    }
    return true;
}
