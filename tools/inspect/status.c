/* `cliq status`. It reads boards through /proc/PID/fd, so it needs nothing from the ranks, which may be
 * stopped, and the kernel keeps other users out. */
#include <fcntl.h>
#include <glob.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "boot/meet.h"
#include "inspect/inspect.h"

static const char usage[] =
    "usage: cliq status [--json] [PID]...\n"
    "Shows each communicator that this user's processes have on this host, or only those of the PIDs:\n"
    "what each rank is in, how long it has waited, and which ranks hold the others up.\n";

struct sighting {
    ino_t board;
    int pid, fd;
};

struct rank_state {
    int name, pid;
    const char *state;
    struct cq_phrase call;
    uint64_t sequence, since; /* `since` is 0 if it does not wait, or not measurably */
    struct cq_diary_series queued;
    bool waits;
    cq_ranks awaited;
};

struct snapshot {
    ino_t id;
    struct cq_phrase program;
    struct cq_group group; /* of a copy of the board */
    struct rank_state rank[CQ_MAX_RANKS];
    cq_ranks holders;
    bool is_apart, is_deadlocked;
};

/* ---- Finding boards ---- */

static int compare_sightings(const void *first, const void *second) {
    const struct sighting *a = first;
    const struct sighting *b = second;
    return a->board != b->board ? (a->board > b->board) - (a->board < b->board) : a->pid - b->pid;
}

static struct sighting *find_boards(size_t *count) {
    static const char wanted[] = "/memfd:" CQ_BOARD_LABEL " ";
    glob_t paths = {0};
    glob("/proc/[0-9]*/fd/[0-9]*", GLOB_NOSORT, NULL, &paths);
    struct sighting *sightings = calloc(paths.gl_pathc + 1, sizeof *sightings);
    if (!sightings)
        quit(EXIT_FAILURE, "out of memory");
    *count = 0;
    for (size_t i = 0; i < paths.gl_pathc; i++) {
        const char *path = paths.gl_pathv[i];
        char target[sizeof wanted] = "";
        struct stat file;
        if (readlink(path, target, sizeof target - 1) > 0 && strcmp(target, wanted) == 0 &&
            stat(path, &file) == 0 && file.st_uid == geteuid())
            sightings[(*count)++] =
                (struct sighting){file.st_ino, (int)strtol(path + strlen("/proc/"), NULL, 10),
                                  (int)strtol(strrchr(path, '/') + 1, NULL, 10)};
    }
    globfree(&paths);
    qsort(sightings, *count, sizeof *sightings, compare_sightings);
    return sightings;
}

static bool copy_board(const struct sighting *sighting, struct cq_group *group) {
    const int fd = open(cq_phrase("/proc/%d/fd/%d", sighting->pid, sighting->fd).text,
                        O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (fd < 0)
        return false;
    struct stat file;
    const bool is_same = fstat(fd, &file) == 0 && file.st_ino == sighting->board;
    const ssize_t bytes = is_same ? read(fd, group->board, cq_board_bytes(CQ_MAX_RANKS)) : 0;
    close(fd);
    for (group->size = 1; group->size <= CQ_MAX_RANKS; group->size++) {
        if (bytes == (ssize_t)cq_board_bytes(group->size))
            return group->board->fault_owner <= (uint32_t)group->size;
    }
    return false; /* of another version */
}

/* The second and third fields of /proc/PID/stat. */
static struct cq_phrase describe_process(int pid, bool *is_stopped) {
    char line[512] = "";
    FILE *file = fopen(cq_phrase("/proc/%d/stat", pid).text, "re");
    if (file) {
        (void)!fread(line, 1, sizeof line - 1, file);
        fclose(file);
    }
    const char *opening = strchr(line, '(');
    const char *closing = strrchr(line, ')');
    *is_stopped = closing && (closing[2] == 'T' || closing[2] == 't');
    return opening && closing ? cq_phrase("%.*s", (int)(closing - opening - 1), opening + 1) : cq_phrase("?");
}

/* ---- Who waits for whom ---- */

static cq_ranks awaited_in_collective(struct cq_group *group, const struct cq_diary *diary) {
    cq_ranks awaited = 0;
    group->step = diary->awaited_step;
    for (int rank = 0; rank < group->size; rank++) {
        if (group->step ? !cq_has_arrived(group, rank)
                        : cq_member(group, rank)->diary.collectives.count < diary->collectives.count)
            awaited |= cq_rank_bit(rank);
    }
    return awaited;
}

static void read_wait(struct cq_group *group, const struct cq_diary *diary, struct rank_state *state) {
    state->waits = diary->shrinks_since || diary->waits_since || diary->message;
    if (diary->shrinks_since) {
        state->call = cq_phrase("comm_shrink");
        state->since = diary->shrinks_since;
    } else if (diary->waits_since) {
        state->since = diary->waits_since;
        state->awaited = awaited_in_collective(group, diary);
    } else if (diary->message) {
        state->call = cq_message_phrase(diary->message);
        state->since = diary->message_since;
    }
    for (int rank = 0; rank < group->size; rank++) {
        const struct cq_diary *theirs = &cq_member(group, rank)->diary;
        if (diary->shrinks_since ? !theirs->shrinks_since && !cq_is_gone(group, rank)
            : state->waits       ? !diary->waits_since && group->name[rank] == cq_message_peer(diary->message)
                                 : theirs->queued.count < diary->queued.count)
            state->awaited |= cq_rank_bit(rank);
    }
}

static struct rank_state read_rank(struct cq_group *group, int rank, const struct sighting *sightings,
                                   size_t count) {
    const struct cq_member *member = cq_member(group, rank);
    const struct cq_diary *diary = &member->diary;
    struct rank_state state = {group->name[rank], member->place.pid, .sequence = cq_collective_number(diary),
                               .queued = diary->queued};
    bool is_stopped = false;
    state.call = state.sequence ? cq_signature_phrase(diary->collectives.latest) : cq_phrase("set-up");
    for (size_t i = 0; i < count; i++) {
        if (sightings[i].pid == state.pid) /* else it is a number in another namespace */
            describe_process(state.pid, &is_stopped);
    }
    if (!cq_is_gone(group, rank))
        read_wait(group, diary, &state);
    state.state = cq_has_crashed(group, rank) ? "dead"
                  : cq_is_gone(group, rank)   ? "left"
                  : is_stopped                ? "stopped"
                  : !member->life             ? "joining"
                  : state.waits               ? "waiting"
                                              : "running";
    return state;
}

/* Those that are awaited, and not themselves held up by a rank that is in sight. */
static void find_holders(struct snapshot *snapshot) {
    cq_ranks awaited = 0;
    cq_ranks held_up = 0;
    for (int rank = 0; rank < snapshot->group.size; rank++) {
        const struct rank_state *state = &snapshot->rank[rank];
        awaited |= state->awaited;
        held_up |= state->awaited && strcmp(state->state, "waiting") == 0 ? cq_rank_bit(rank) : 0;
    }
    snapshot->holders = awaited & ~held_up;
    snapshot->is_deadlocked = awaited && !snapshot->holders;
    for (cq_ranks left = held_up; left; left &= left - 1) { /* a short wait may be about to end */
        const uint64_t since = snapshot->rank[cq_lowest_rank(left)].since;
        snapshot->is_deadlocked &= since + CQ_SECOND < cq_now();
    }
}

/* `sightings` are all of one board. */
static bool take_snapshot(struct snapshot *snapshot, const struct sighting *sightings, size_t count) {
    struct cq_group *group = &snapshot->group;
    size_t source = 0;
    while (source < count && !copy_board(&sightings[source], group))
        source++;
    if (source == count)
        return false;
    bool has_life = false;
    snapshot->id = sightings->board;
    snapshot->program = describe_process(sightings[source].pid, &(bool){0});
    snapshot->is_apart = cq_member(group, 0)->place.is_apart;
    for (int rank = 0; rank < group->size; rank++) {
        group->name[rank] = cq_member(group, rank)->life ? cq_member(group, rank)->place.name : rank;
        has_life |= !cq_is_gone(group, rank);
    }
    for (int rank = 0; rank < group->size; rank++)
        snapshot->rank[rank] = read_rank(group, rank, sightings, count);
    find_holders(snapshot);
    return has_life; /* else a forked child has the descriptor */
}

/* ---- Output ---- */

static double seconds_waited(const struct rank_state *state) {
    return state->since ? cq_seconds(cq_max(cq_roughly_now(), state->since) - state->since) : 0;
}

static const cliq_fault *fault_of(const struct cq_group *group) {
    const uint32_t owner = group->board->fault_owner;
    if (!owner)
        return NULL;
    cliq_fault *fault = &cq_member(group, (int)owner - 1)->fault;
    fault->message[sizeof fault->message - 1] = '\0';
    return fault;
}

static void print_table(const struct snapshot *snapshot) {
    const struct cq_group *group = &snapshot->group;
    printf("%s: communicator %ju, with %d rank%s%s\n", snapshot->program.text, (uintmax_t)snapshot->id,
           group->size, group->size == 1 ? "" : "s",
           snapshot->is_apart ? " here and more on other hosts" : "");
    printf("  %5s %8s  %-8s %9s %9s  %s\n", "rank", "pid", "state", "sequence", "waited", "call");
    for (const struct rank_state *state = snapshot->rank; state < snapshot->rank + group->size; state++) {
        printf("  %5d %8d  %-8s %9" PRIu64 " %9s  %s%s", state->name, state->pid, state->state,
               state->sequence, state->since ? cq_phrase("%.1f s", seconds_waited(state)).text : "-",
               state->waits ? "" : "last in ", state->call.text);
        if (state->queued.count)
            printf("; queued %" PRIu64 " on streams, last %s", state->queued.count,
                   cq_signature_phrase(state->queued.latest).text);
        if (state->awaited)
            printf("; needs %s", cq_named_ranks_phrase(state->awaited, group->name).text);
        putchar('\n');
    }
    if (fault_of(group))
        printf("  Failed with %s: %s\n", cliq_status_name(fault_of(group)->status), fault_of(group)->message);
    if (snapshot->holders)
        printf("  Held up by %s.\n", cq_named_ranks_phrase(snapshot->holders, group->name).text);
    if (snapshot->is_deadlocked)
        puts("  The ranks wait for each other.");
}

/* Bytes past ASCII are taken for Latin-1, since they need not be valid UTF-8. */
static void print_text(const char *before, const char *text) {
    printf("%s\"", before);
    for (size_t at = 0, length = strlen(text); at < length; at++) {
        const unsigned char byte = (unsigned char)text[at];
        printf(byte < ' ' || byte > '~' || byte == '"' || byte == '\\' ? "\\u%04x" : "%c", byte);
    }
    putchar('"');
}

static void print_ranks(const char *before, cq_ranks ranks, const int *names) {
    printf("%s[", before);
    for (; ranks; ranks &= ranks - 1)
        printf("%d%s", names[cq_lowest_rank(ranks)], ranks & (ranks - 1) ? ", " : "");
    putchar(']');
}

static void print_json(const struct snapshot *snapshot) {
    const struct cq_group *group = &snapshot->group;
    const cliq_fault *fault = fault_of(group);
    printf("\n {\"id\": %ju, \"has_other_hosts\": %s, \"is_deadlocked\": %s", (uintmax_t)snapshot->id,
           snapshot->is_apart ? "true" : "false", snapshot->is_deadlocked ? "true" : "false");
    print_text(", \"program\": ", snapshot->program.text);
    print_text(", \"status\": ", cliq_status_name(fault ? fault->status : CLIQ_OK));
    print_text(", \"fault\": ", fault ? fault->message : "");
    print_ranks(", \"held_up_by\": ", snapshot->holders, group->name);
    printf(", \"ranks\": [");
    for (const struct rank_state *state = snapshot->rank; state < snapshot->rank + group->size; state++) {
        printf("%s\n  {\"rank\": %d, \"pid\": %d, \"state\": \"%s\", \"sequence\": %" PRIu64
               ", \"waited_seconds\": %.3f, \"queued_on_streams\": %" PRIu64,
               state == snapshot->rank ? "" : ",", state->name, state->pid, state->state, state->sequence,
               seconds_waited(state), state->queued.count);
        print_text(", \"call\": ", state->call.text);
        print_ranks(", \"needs\": ", state->awaited, group->name);
        putchar('}');
    }
    printf("]}");
}

int status_command(int argc, char **argv) {
    bool as_json = false;
    while (next_option(argc, argv, "", (struct option[]){{"json", no_argument, NULL, 'j'}, {0}}, usage) != -1)
        as_json = true;
    for (int i = optind; i < argc; i++)
        number_option("a PID", argv[i], 1, INT32_MAX);

    size_t count;
    int shown = 0;
    struct sighting *sightings = find_boards(&count);
    static struct snapshot snapshot;
    if (!(snapshot.group.board = aligned_alloc(CQ_APART, cq_board_bytes(CQ_MAX_RANKS))))
        quit(EXIT_FAILURE, "out of memory");
    fputs(as_json ? "{\"communicators\": [" : "", stdout);
    for (size_t first = 0, end; first < count; first = end) {
        bool is_wanted = optind == argc;
        for (end = first; end < count && sightings[end].board == sightings[first].board; end++) {
            for (int i = optind; i < argc; i++)
                is_wanted |= number_option("a PID", argv[i], 1, INT32_MAX) == sightings[end].pid;
        }
        if (!is_wanted || !take_snapshot(&snapshot, sightings + first, end - first))
            continue;
        fputs(!shown++ ? "" : as_json ? "," : "\n", stdout);
        as_json ? print_json(&snapshot) : print_table(&snapshot);
    }
    fputs(as_json ? "]}\n" : shown ? "" : "No communicator of this user is open on this host.\n", stdout);
    free(snapshot.group.board);
    free(sightings);
    return EXIT_SUCCESS;
}
