#include "faults/campaign.h"

#include <semaphore.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "boot/job.h"
#include "support/ranks.h"

enum { MOST_RANKS = 6, MOST_ROUNDS = 12 };
static const char *const harm_names[HARMS] = {"kill", "stop", "delay", "abort", "disagree", "cut", "fail"};

/* Only a stopped rank may make a call last this long. */
#define LONG_TIMEOUT 60.0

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
    atomic_int progress[MOST_RANKS]; /* set-ups and steps that each has ended */
    _Atomic uint64_t quitters;       /* those that left after an error */
    _Atomic uint64_t blamed;         /* those that were said to have died or exited */
    atomic_bool call_has_failed;
    uint64_t members[MOST_RANKS][MOST_ROUNDS]; /* after each shrink */
};

/* A process that outlives its trial. */
struct post {
    sem_t start;
    atomic_bool is_idle;
};

static const struct campaign *campaign;
static struct trial *trial;
static struct post *posts;
static pid_t pids[MOST_RANKS]; /* 0 once reaped */
static int own_rank;

#define REQUIRE(condition)                                                                                   \
    CHECK_THAT(condition, "%s; CAMPAIGN_SEED=%llu, %s, %d ranks%s, victims %#llx, call %ld: %s", #condition, \
               (unsigned long long)trial->seed, harm_names[trial->harm], trial->size,                        \
               trial->over_tcp ? " over TCP" : "", (unsigned long long)trial->victims, trial->failing_call,  \
               cliq_last_error())

/* ---- A rank ---- */

static void judge(cliq_comm *comm, cliq_status status) {
    cliq_fault fault;
    trial->errors++;
    REQUIRE(trial->harm != DELAY && trial->harm != CUT);
    REQUIRE((status == CLIQ_ERR_MISMATCH) == (trial->harm == DISAGREE) && status != CLIQ_ERR_ARGUMENT);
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

static void take_part(void) {
    const int rank = own_rank;
    const bool is_victim = trial->victims >> rank & 1;
    const cliq_options options = {sizeof options,
                                  trial->harm == STOP ? campaign->short_timeout : LONG_TIMEOUT};
    cliq_comm *comm = NULL;
    if (trial->failing_call && is_victim)
        campaign->fail_call(trial->failing_call, &trial->call_has_failed);
    cliq_status status = cliq_comm_create(&trial->id, rank, trial->size, &options, &comm);
    trial->created += status == CLIQ_OK;
    trial->joined++;
    if (trial->harm == KILL && trial->failing_call) {
        campaign->fail_call(0, NULL);
        REQUIRE(status == CLIQ_OK || strstr(cliq_last_error(), rank_text(__builtin_ctzll(trial->victims))));
    }
    for (int round = 0; status == CLIQ_OK; round++) {
        const int odd_step = round == 0 ? (int)(trial->seed % (uint64_t)trial->steps) : -1;
        const struct workload workload = {trial->seed * MOST_ROUNDS + (uint64_t)round,
                                          round ? 2 : trial->steps,
                                          trial->harm == ABORT && is_victim ? odd_step : -1,
                                          trial->harm == DISAGREE ? odd_step : -1,
                                          is_victim,
                                          trial->harm == FAIL_CALL,
                                          trial->harm == STOP && round == 0 ? campaign->short_timeout : 0,
                                          &trial->progress[rank]};
        trial->progress[rank]++;
        REQUIRE(round < MOST_ROUNDS);
        if ((status = campaign->work(comm, workload)) != CLIQ_OK)
            judge(comm, status);
        else if (round > 0)
            break;
        status = shrink(&comm, &trial->members[rank][round]);
        if (trial->harm == FAIL_CALL)
            campaign->fail_call(0, NULL);
        REQUIRE(status == CLIQ_OK || trial->harm == FAIL_CALL ||
                (trial->harm == STOP && (is_victim || strstr(cliq_last_error(), "majority"))));
    }
    if (status != CLIQ_OK) {
        judge(NULL, status);
        trial->quitters |= UINT64_C(1) << rank;
    }
    trial->progress[rank] = INT32_MAX;
    OK(cliq_comm_free(comm));
}

static noreturn void be_rank(int rank) {
    const bool has_links = getenv("CLIQ_LINKS");
    own_rank = rank;
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    if (getenv("TEST_HOSTS"))
        move_to_host(host_of(rank, trial->size));
    if (campaign->prepare)
        campaign->prepare(rank);
    do {
        alarm(0);
        posts[rank].is_idle = true;
        while (campaign->prepare && sem_wait(&posts[rank].start) != 0) {
        }
        if (trial->size == 0)
            exit(EXIT_SUCCESS);
        alarm((unsigned)(2 * LONG_TIMEOUT));
        if (!has_links)
            trial->over_tcp ? setenv("CLIQ_LINKS", "tcp", 1) : unsetenv("CLIQ_LINKS");
        campaign->audit(take_part);
        REQUIRE(mapped_bytes("memfd:cliq") == 0);
    } while (campaign->prepare);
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

/* Whether its process has ended, or awaits the next trial. */
static bool is_done(int rank) {
    siginfo_t end = {0};
    const bool is_doomed = trial->harm == KILL && trial->victims >> rank & 1;
    CHECK(waitid(P_PID, (id_t)pids[rank], &end, WEXITED | WNOHANG | WNOWAIT) == 0);
    return end.si_pid || (campaign->prepare && !is_doomed && posts[rank].is_idle);
}

/* A moment that is counted from now, or from a step of the first victim's. */
static void await_moment(int victim, uint64_t *state) {
    const bool is_first = victim == __builtin_ctzll(trial->victims);
    const int progress =
        is_first && random_below(state, 3) ? 1 + (int)random_below(state, (size_t)trial->steps + 2) : 0;
    const size_t span = (size_t)(1e6 * campaign->stride * trial->size * (trial->over_tcp ? 2 : 1));
    while (trial->progress[victim] < progress && !is_done(victim))
        sleep_for(0.0001);
    sleep_for(1e-6 * (double)(progress ? random_size(state, span) : random_below(state, span)));
}

static void do_harm(uint64_t *state) {
    if (trial->harm == ABORT || trial->harm == DISAGREE || trial->failing_call)
        return;
    /* A desk cannot know of a rank that dies before it calls. */
    while (getenv("TEST_HOSTS") && trial->harm == KILL && trial->joined < trial->size)
        sleep_for(0.0002);
    for (int rank = 0; rank < trial->size; rank++) {
        if (!(trial->victims >> rank & 1))
            continue;
        await_moment(rank, state);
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
static void reap(void) {
    struct cq_id id;
    int tombstones[MOST_RANKS];
    OK(cq_id_unpack(&trial->id, &id, &(struct cq_venue){0}));
    for (uint64_t left = (UINT64_C(1) << trial->size) - 1; left; sleep_for(0.0002)) {
        for (int rank = 0; rank < trial->size; rank++) {
            const bool is_victim = trial->victims >> rank & 1;
            int status = 0;
            if (!(left >> rank & 1))
                continue;
            if (trial->harm == STOP && is_victim && !(left & ~trial->victims))
                kill(pids[rank], SIGCONT);
            if (!is_done(rank) ||
                (trial->harm == STOP && is_victim && left & ~trial->victims && campaign->prepare))
                continue;
            if (waitpid(pids[rank], &status, WNOHANG) == pids[rank])
                pids[rank] = 0;
            REQUIRE(status == 0 || (status == SIGKILL && trial->harm == KILL && is_victim));
            const struct cq_socket_name name = cq_job_tombstone(&id, rank);
            OK(cq_socket_listen(&name, &tombstones[rank]));
            left &= ~(UINT64_C(1) << rank);
        }
    }
    for (int rank = 0; rank < trial->size; rank++)
        cq_close(&tombstones[rank]);
}

static void start_ranks(void) {
    fflush(NULL);
    for (int rank = 0; rank < trial->size; rank++) {
        if (pids[rank])
            continue;
        posts[rank].is_idle = false;
        CHECK(sem_init(&posts[rank].start, 1, 0) == 0);
        CHECK((pids[rank] = fork()) >= 0);
        if (pids[rank] == 0)
            be_rank(rank);
    }
    for (int rank = 0; campaign->prepare && rank < trial->size; rank++) {
        while (!posts[rank].is_idle && !is_done(rank))
            sleep_for(0.001);
    }
    for (int rank = 0; campaign->prepare && rank < trial->size; rank++) {
        posts[rank].is_idle = false;
        sem_post(&posts[rank].start);
    }
}

static void dismiss_ranks(void) {
    int status;
    trial->size = 0;
    for (int rank = 0; rank < MOST_RANKS; rank++)
        CHECK(!pids[rank] || sem_post(&posts[rank].start) == 0);
    for (int rank = 0; rank < MOST_RANKS; rank++)
        CHECK(!pids[rank] || (waitpid(pids[rank], &status, 0) == pids[rank] && status == 0));
    memset(pids, 0, sizeof pids);
}

static void run_trial(uint64_t *state) {
    alarm((unsigned)(4 * LONG_TIMEOUT));
    OK(cliq_id_create(
        &(cliq_options){sizeof(cliq_options), .flags = getenv("TEST_HOSTS") ? CLIQ_ACROSS_HOSTS : 0},
        &trial->id));
    start_ranks();
    do_harm(state);
    reap();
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

static void begin(const struct campaign *chosen) {
    campaign = chosen;
    trial = allocate_shared(sizeof *trial);
    posts = allocate_shared(MOST_RANKS * sizeof *posts);
}

static enum harm harm_of(uint64_t seed) {
    static const enum harm harms[20] = {KILL, KILL, ABORT, STOP,  KILL,     DISAGREE, DELAY,
                                        KILL, CUT,  KILL,  DELAY, KILL,     ABORT,    KILL,
                                        CUT,  KILL, DELAY, KILL,  DISAGREE, KILL};
    const char *wanted = getenv("CAMPAIGN_HARM");
    enum harm harm = wanted ? KILL : harms[seed % COUNT_OF(harms)];
    while (wanted && strcmp(wanted, harm_names[harm]) != 0)
        CHECK_THAT(++harm < FAIL_CALL, "CAMPAIGN_HARM is \"%s\", which is no harm", wanted);
    const char *hosts = getenv("TEST_HOSTS");
    return harm == CUT && (!hosts || strstr(hosts, "by-user")) ? DELAY : harm;
}

void run_campaign(const struct campaign *chosen) {
    const uint64_t first = number_from("CAMPAIGN_SEED", 1);
    const uint64_t trials = number_from("CAMPAIGN_TRIALS", (uint64_t)chosen->trials);
    int tried[HARMS] = {0};
    int felt[HARMS] = {0};
    begin(chosen);
    for (uint64_t seed = first; seed < first + trials; seed++) {
        uint64_t state = seed;
        const enum harm harm = harm_of(seed);
        const int least = harm == STOP ? 3 : 2;
        *trial = (struct trial){
            seed, harm, least + (int)random_below(&state, (size_t)(campaign->most_ranks + 1 - least))};
        trial->steps = 1 + (int)random_below(&state, (size_t)campaign->most_steps);
        trial->over_tcp = !uses_network() && random_below(&state, 4) == 0;
        for (size_t count = harm == KILL || harm == DELAY ? 1 + random_size(&state, 3) : 1; count > 0;
             count--)
            trial->victims |= UINT64_C(1) << random_below(&state, (size_t)trial->size);
        run_trial(&state);
        tried[harm]++;
        felt[harm] += trial->errors > 0;
    }
    dismiss_ranks();
    for (int harm = 0; harm < FAIL_CALL; harm++)
        printf("%s: %d trials, %d with errors\n", harm_names[harm], tried[harm], felt[harm]);
    CHECK(felt[ABORT] == tried[ABORT] && felt[DISAGREE] == tried[DISAGREE]);
}

void fail_each_call(const struct campaign *chosen, int victim, bool over_tcp) {
    long call = 0;
    begin(chosen);
    do {
        *trial = (struct trial){1, FAIL_CALL, 2, 1, over_tcp, 1U << victim, ++call};
        run_trial(&(uint64_t){0});
        REQUIRE(trial->over_tcp || trial->created != 1); /* over TCP, a later fault can overtake set-up */
    } while (trial->call_has_failed);
    CHECK(call > 40 && trial->errors == 0);
}

void die_at_each_call(const struct campaign *chosen, int victim) {
    long call = 0;
    begin(chosen);
    do {
        *trial = (struct trial){1, KILL, 4, 1, false, 1U << victim, ++call};
        run_trial(&(uint64_t){0});
    } while (trial->call_has_failed);
    CHECK(call > 20 && trial->errors == 0);
}
