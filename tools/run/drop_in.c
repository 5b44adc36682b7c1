#include "run/drop_in.h"

#include <errno.h>
#include <limits.h>
#include <netinet/in.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/error.h"
#include "command.h"

#define FROM_COMMAND "/../lib/cliq/libnccl.so.2"

void preload_drop_in(void) {
    char wanted[PATH_MAX + sizeof FROM_COMMAND] = "";
    char path[PATH_MAX];
    char *name = readlink("/proc/self/exe", wanted, PATH_MAX) > 0 ? strrchr(wanted, '/') : NULL;
    if (!name)
        quit(EXIT_FAILURE, "cannot find this command's folder in /proc");
    memcpy(name, FROM_COMMAND, sizeof FROM_COMMAND);
    /* The loader would only warn of either problem, and the program would run on NVIDIA's library. */
    if (!realpath(wanted, path))
        quit(EXIT_FAILURE, "cannot preload %s: %s", wanted, strerror(errno));
    if (strpbrk(path, " :"))
        quit(EXIT_FAILURE,
             "LD_PRELOAD cannot name \"%s\"; copy it to a path without spaces and colons, and preload that",
             path);

    const char *earlier = getenv("LD_PRELOAD"); /* it stays first, as a sanitizer's runtime must */
    char *list;
    if (asprintf(&list, "%s%s%s", earlier ? earlier : "", earlier && *earlier ? ":" : "", path) < 0)
        quit(EXIT_FAILURE, "there is no memory for LD_PRELOAD");
    setenv("LD_PRELOAD", list, 1);
    free(list);
}

void set_torch_store(void) {
    setenv("MASTER_ADDR", "127.0.0.1", 0);
    if (getenv("MASTER_PORT"))
        return;
    struct sockaddr_in address = {AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    const int probe = socket(AF_INET, SOCK_STREAM, 0);
    /* Without loopback no port is named: only some programs need one. */
    if (probe >= 0 && bind(probe, (struct sockaddr *)&address, sizeof address) == 0 &&
        getsockname(probe, (struct sockaddr *)&address, &(socklen_t){sizeof address}) == 0)
        setenv("MASTER_PORT", cq_phrase("%d", ntohs(address.sin_port)).text, 1);
    if (probe >= 0)
        close(probe);
}

void set_torch_ranks(int rank, int ranks) {
    setenv("RANK", cq_phrase("%d", rank).text, 1);
    setenv("LOCAL_RANK", cq_phrase("%d", rank).text, 1);
    setenv("WORLD_SIZE", cq_phrase("%d", ranks).text, 1);
    setenv("LOCAL_WORLD_SIZE", cq_phrase("%d", ranks).text, 1);
}
