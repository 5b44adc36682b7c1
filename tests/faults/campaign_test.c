/* The fault campaign: seeded random programs, in which ranks are killed, stopped, delayed and cut off at
 * random moments, or in which one call to the system fails. Survivors shrink and go on. No rank may hang,
 * crash, leak, or report success with a wrong result.
 *
 * CAMPAIGN_TRIALS and CAMPAIGN_SEED choose the trials. A seed fixes the plan, but not the scheduler's part.
 */
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "boot/job.h"
#include "faults/failing.h"
#include "faults/workload.h"
#include "support/ranks.h"

enum { MOST_RANKS = 6, MOST_ROUNDS = 12 };
enum harm { KILL, STOP, DELAY, ABORT, CUT, FAIL_CALL, HARMS };

/* Only a stopped rank may make a call last this long. */
#define LONG_TIMEOUT 60.0
#define SHORT_TIMEOUT 0.15

struct trial {
    uint64_t seed;
    enum harm harm;
    int size, steps;
    bool over_tcp;
    uint64_t victims;
    long failing_call;
    cliq_id id;

    /* From the ranks. */
    atomic_int joined, created, errors;
    _Atomic uint64_t quitters; /* those that left after an error */
    _Atomic uint64_t blamed;   /* those that were said to have died or exited */
    atomic_bool call_has_failed;
    uint64_t members[MOST_RANKS][MOST_ROUNDS]; /* after each shrink */
};

static struct trial *trial;

#define REQUIRE(condition)                                                                                   \
    CHECK_THAT(condition, "%s; CAMPAIGN_SEED=%llu, harm %d, %d ranks%s, victims %#llx, call %ld: %s",        \
               #condition, (unsigned long long)trial->seed, trial->harm, trial->size,                        \
               trial->over_tcp ? " over TCP" : "", (unsigned long long)trial->victims, trial->failing_call,  \
               cliq_last_error())

/* ---- A rank ---- */

static void judge(cliq_comm *comm, cliq_status status) {
    cliq_fault fault;
    trial->errors++;
    REQUIRE(trial->harm != DELAY && trial->harm != CUT);
    REQUIRE(status != CLIQ_ERR_MISMATCH && status != CLIQ_ERR_ARGUMENT);
    REQUIRE(status != CLIQ_ERR_TIMEOUT || trial->harm == STOP);
    REQUIRE(trial->harm != KILL || status == CLIQ_ERR_PEER || status == CLIQ_ERR_ABORTED);
    if (comm && cliq_comm_status(comm, &fault) == CLIQ_ERR_PEER && strstr(fault.message, "died") &&
        fault.rank >= 0)
        trial->blamed |= UINT64_C(1) << cliq_world_rank(comm, fault.rank);
}

static cliq_status shrink(cliq_comm **comm, uint64_t *members) {
    int drop[MOST_RANKS];
    size_t count = 0;
    cliq_comm *rest;
    for (int rank = 0; trial->harm == STOP && rank < cliq_size(*comm); rank++) {
        if (trial->victims >> cliq_world_rank(*comm, rank) & 1)
            drop[count++] = rank;
    }
    const cliq_status status =
        cliq_comm_shrink(*comm, drop, count, &(cliq_options){sizeof(cliq_options), LONG_TIMEOUT}, &rest);
    if (status != CLIQ_OK)
        return status;
    OK(cliq_comm_free(*comm));
    *comm = rest;
    for (int rank = 0; rank < cliq_size(rest); rank++)
        *members |= UINT64_C(1) << cliq_world_rank(rest, rank);
    return CLIQ_OK;
}

static void take_part(int rank) {
    const bool is_victim = trial->victims >> rank & 1;
    const cliq_options options = {sizeof options, trial->harm == STOP ? SHORT_TIMEOUT : LONG_TIMEOUT};
    cliq_comm *comm = NULL;
    if (trial->harm == FAIL_CALL && is_victim)
        fail_call(trial->failing_call, &trial->call_has_failed);
    cliq_status status = cliq_comm_create(&trial->id, rank, trial->size, &options, &comm);
    trial->created += status == CLIQ_OK;
    trial->joined++;
    for (int round = 0; status == CLIQ_OK; round++) {
        const bool aborts = trial->harm == ABORT && is_victim && round == 0;
        const struct workload workload = {
            trial->seed * MOST_ROUNDS + (uint64_t)round, round ? 2 : trial->steps,
            aborts ? (int)(trial->seed % (uint64_t)trial->steps) : -1, trial->harm == FAIL_CALL,
            trial->harm == STOP && round == 0 ? SHORT_TIMEOUT : 0};
        REQUIRE(round < MOST_ROUNDS);
        if ((status = run_workload(comm, workload)) != CLIQ_OK)
            judge(comm, status);
        else if (round > 0)
            break;
        status = shrink(&comm, &trial->members[rank][round]);
        fail_call(0, NULL);
        REQUIRE(status == CLIQ_OK || trial->harm == FAIL_CALL ||
                (trial->harm == STOP && (is_victim || strstr(cliq_last_error(), "majority"))));
    }
    if (status != CLIQ_OK) {
        judge(NULL, status);
        trial->quitters |= UINT64_C(1) << rank;
    }
    OK(cliq_comm_free(comm));
}

static noreturn void be_rank(int rank) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    alarm((unsigned)(2 * LONG_TIMEOUT));
    if (getenv("TEST_HOSTS"))
        move_to_host(host_of(rank, trial->size));
    if (trial->over_tcp)
        setenv("CLIQ_LINKS", "tcp", 1);
    const int descriptors = count_entries("/proc/self/fd");
    const struct holdings before = holdings();
    take_part(rank);
    REQUIRE(holdings().allocations == before.allocations && holdings().threads == before.threads);
    REQUIRE(count_entries("/proc/self/fd") == descriptors && mapped_bytes("memfd:cliq") == 0);
    _exit(EXIT_SUCCESS);
}

/* ---- The launcher ---- */

static void set_link(const char *state) {
    const pid_t child = fork();
    int status;
    if (child == 0) {
        execlp("ip", "ip", "-n", "switch", "link", "set", "port1", state, NULL);
        _exit(EXIT_FAILURE);
    }
    CHECK(waitpid(child, &status, 0) == child && status == 0);
}

static void do_harm(const pid_t *pids, uint64_t *state) {
    /* A desk cannot know of a rank that dies before it calls. */
    while (getenv("TEST_HOSTS") && trial->harm == KILL && trial->joined < trial->size)
        sleep_for(0.0002);
    for (int rank = 0; trial->harm != ABORT && trial->harm != FAIL_CALL && rank < trial->size; rank++) {
        if (!(trial->victims >> rank & 1))
            continue;
        sleep_for(1e-6 * (double)random_below(state, (size_t)trial->size * (trial->over_tcp ? 4000 : 2000)));
        trial->harm == CUT ? set_link("down")
                           : (void)kill(pids[rank], trial->harm == KILL ? SIGKILL : SIGSTOP);
        if (trial->harm == DELAY || trial->harm == CUT)
            sleep_for(1e-6 * (double)random_size(state, 30000));
        if (trial->harm == DELAY)
            kill(pids[rank], SIGCONT);
        if (trial->harm == CUT)
            set_link("up");
    }
}

/* Like `cliq run`, it marks the ranks that have ended, for those that are still in set-up. */
static void reap(const pid_t *pids) {
    struct cq_id id;
    int tombstones[MOST_RANKS];
    OK(cq_id_unpack(&trial->id, &id, &(struct cq_venue){0}));
    for (uint64_t left = (UINT64_C(1) << trial->size) - 1; left;) {
        int status;
        int rank = 0;
        for (int victim = 0; trial->harm == STOP && !(left & ~trial->victims) && victim < trial->size;
             victim++) {
            if (left >> victim & 1)
                kill(pids[victim], SIGCONT);
        }
        const pid_t pid = wait(&status);
        while (rank < trial->size && pids[rank] != pid)
            rank++;
        REQUIRE(rank < trial->size);
        REQUIRE(status == 0 || (status == SIGKILL && trial->harm == KILL && trial->victims >> rank & 1));
        const struct cq_socket_name name = cq_job_tombstone(&id, rank);
        OK(cq_socket_listen(&name, &tombstones[rank]));
        left &= ~(UINT64_C(1) << rank);
    }
    for (int rank = 0; rank < trial->size; rank++)
        cq_close(&tombstones[rank]);
}

static void run_trial(uint64_t *state) {
    pid_t pids[MOST_RANKS] = {0};
    OK(cliq_id_create(
        &(cliq_options){sizeof(cliq_options), .flags = getenv("TEST_HOSTS") ? CLIQ_ACROSS_HOSTS : 0},
        &trial->id));
    fflush(NULL);
    for (int rank = 0; rank < trial->size; rank++) {
        CHECK((pids[rank] = fork()) >= 0);
        if (pids[rank] == 0)
            be_rank(rank);
    }
    do_harm(pids, state);
    reap(pids);
    REQUIRE(!(trial->blamed & ~trial->victims & ~trial->quitters));
    for (int round = 0; round < MOST_ROUNDS; round++) {
        uint64_t agreed = 0;
        for (int rank = 0; rank < trial->size; rank++) {
            const uint64_t members = trial->members[rank][round];
            if (!members || (trial->harm == KILL && trial->victims >> rank & 1))
                continue;
            REQUIRE(!agreed || members == agreed);
            REQUIRE(round > 0 ||
                    !(~members & ~trial->victims & ~trial->quitters & ((1U << trial->size) - 1)));
            agreed = members;
        }
    }
}

static uint64_t number_from(const char *name, uint64_t fallback) {
    const char *text = getenv(name);
    return text ? strtoull(text, NULL, 10) : fallback;
}

TEST(random_harm_at_random_moments) {
    static const enum harm harms[] = {KILL, KILL, KILL,  KILL,  KILL,  KILL,  KILL,  KILL,  KILL, KILL,
                                      KILL, KILL, DELAY, DELAY, DELAY, DELAY, ABORT, ABORT, STOP, CUT};
    static const char *const names[HARMS] = {"kill", "stop", "delay", "abort", "cut"};
    const bool has_hosts = getenv("TEST_HOSTS");
    const uint64_t first = number_from("CAMPAIGN_SEED", 1);
    const uint64_t trials = number_from("CAMPAIGN_TRIALS", has_hosts ? 10 : 100);
    int tried[HARMS] = {0};
    int felt[HARMS] = {0};
    trial = allocate_shared(sizeof *trial);
    for (uint64_t seed = first; seed < first + trials; seed++) {
        uint64_t state = seed;
        const enum harm harm = harms[random_below(&state, COUNT_OF(harms) - !has_hosts)];
        const int least = harm == STOP ? 3 : 2;
        *trial =
            (struct trial){seed, harm, least + (int)random_below(&state, (size_t)(MOST_RANKS + 1 - least))};
        trial->steps = 1 + (int)random_below(&state, 30);
        trial->over_tcp = !has_hosts && random_below(&state, 4) == 0;
        for (size_t count = harm == KILL || harm == DELAY ? 1 + random_size(&state, 3) : 1; count > 0;
             count--)
            trial->victims |= UINT64_C(1) << random_below(&state, (size_t)trial->size);
        alarm((unsigned)(4 * LONG_TIMEOUT));
        run_trial(&state);
        tried[harm]++;
        felt[harm] += trial->errors > 0;
    }
    for (int harm = 0; harm < FAIL_CALL; harm++)
        printf("%s: %d trials, %d with errors\n", names[harm], tried[harm], felt[harm]);
    CHECK(felt[ABORT] == tried[ABORT]);
}

/* Of making a communicator, a window, a duplicate and a shrunken one. */
static void fail_each_call(struct rank *way) {
    long call = 0;
    trial = allocate_shared(sizeof *trial);
    do {
        *trial = (struct trial){1, FAIL_CALL, 2, 1, way->rank / 2, 1U << way->rank % 2, ++call};
        alarm((unsigned)(4 * LONG_TIMEOUT));
        run_trial(&(uint64_t){0});
        REQUIRE(trial->over_tcp || trial->created != 1); /* over TCP, a later fault can overtake set-up */
    } while (trial->call_has_failed);
    CHECK(call > 40 && trial->errors == 0);
}

/* On either rank, in shared memory and over TCP. The four mostly wait, so they run side by side. */
TEST(each_allocation_and_system_call_fails_in_turn) {
    RUN(4, fail_each_call, .by_hand = true);
}
