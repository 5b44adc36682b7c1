#include "boot/ancestry.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/error.h"

enum { MOST_ANCESTORS = 256 };

static FILE *open_entry(pid_t pid, const char *entry) {
    return fopen(cq_phrase("/proc/%d/%s", pid, entry).text, "re");
}

/* `text` is left empty if the entry cannot be read. */
static void read_entry(pid_t pid, const char *entry, char *text, size_t capacity) {
    FILE *file = open_entry(pid, entry);
    text[file ? fread(text, 1, capacity - 1, file) : 0] = '\0';
    if (file)
        fclose(file);
}

static pid_t parent_of(pid_t pid) {
    char line[256];
    read_entry(pid, "stat", line, sizeof line);
    const char *name_end = strrchr(line, ')');
    return name_end ? (pid_t)strtol(name_end + strlen(") S"), NULL, 10) : 0;
}

static bool started_with(pid_t pid, const char *variable, const char *value) {
    FILE *file = open_entry(pid, "environ");
    if (!file)
        return false;
    const size_t length = strlen(variable);
    char *entry = NULL;
    size_t capacity = 0;
    bool found = false;
    while (!found && getdelim(&entry, &capacity, '\0', file) > 0)
        found =
            !strncmp(entry, variable, length) && entry[length] == '=' && !strcmp(entry + length + 1, value);
    free(entry);
    fclose(file);
    return found;
}

struct cq_origin cq_origin_of(const char *variable) {
    const char *value = getenv(variable);
    struct cq_origin origin = {0};
    pid_t pid = getpid();
    for (; value && origin.heirs < MOST_ANCESTORS && started_with(pid, variable, value); pid = parent_of(pid))
        origin.heirs++;
    if (origin.heirs > 0) {
        origin.giver = pid;
        read_entry(pid, "cmdline", origin.title, sizeof origin.title);
    }
    return origin;
}
