/* How ranks on several hosts find each other, and who is kept out. Runs under tests/on-hosts. */
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/resource.h>

#include "base/clock.h"
#include "boot/desk.h"
#include "support/ranks.h"

static void check_sum(struct rank *self) {
    int32_t sum = 1;
    OK(cliq_allreduce(self->comm, &sum, &sum, 1, CLIQ_I32, CLIQ_SUM, CLIQ_NOW));
    CHECK(sum == self->size && cliq_rank(self->comm) == self->rank);
}

/* ---- Launchers, by the variables that they set ---- */

static void set_number(const char *name, int value) {
    setenv(name, cq_phrase("%d", value).text, 1);
}

static void init_twice(struct rank *self) {
    for (int time = 0; time < 2; time++) {
        OK(cliq_comm_free(self->comm));
        OK(cliq_init(NULL, &self->comm));
        check_sum(self);
    }
}

static void be_under_torchrun(struct rank *self) {
    setenv("TORCHELASTIC_RUN_ID", "run", 1);
    setenv("MASTER_ADDR", "192.0.2.1", 1);
    set_number("MASTER_PORT", 29500);
    set_number("RANK", self->rank);
    set_number("WORLD_SIZE", self->size);
    set_number("LOCAL_WORLD_SIZE", 2);
    REFUSED(cliq_init(NULL, &self->comm), "torchrun", "CLIQ_TOKEN");
    setenv("CLIQ_TOKEN", "a secret", 1);
    init_twice(self);
}

static void be_under_srun(struct rank *self) {
    setenv("SLURM_STEP_NODELIST", "192.0.2.[1-2,7],spare", 1);
    set_number("SLURM_JOB_ID", 7);
    set_number("SLURM_STEP_ID", 0);
    set_number("SLURM_PROCID", self->rank);
    set_number("SLURM_STEP_NUM_TASKS", self->size);
    set_number("SLURM_STEP_NUM_NODES", 2);
    set_number("SLURM_NODEID", self->rank / 2);
    set_number("SLURM_LOCALID", self->rank % 2);
    setenv("CLIQ_TOKEN", self->data && self->rank == 3 ? "another secret" : "a secret", 1);
    if (!self->data)
        init_twice(self);
    else
        EXPECT(cliq_init(&(cliq_options){sizeof(cliq_options), 1.5}, &self->comm), CLIQ_ERR_TIMEOUT, "rank 3",
               "CLIQ_TOKEN");
    sleep_for(self->data && self->rank == 0 ? 2 : 0); /* its desk has others to tell */
}

TEST(launchers_without_a_secret_need_a_token) {
    RUN(4, be_under_torchrun, .by_hand = true);
    RUN(4, be_under_srun, .by_hand = true);
    RUN(4, be_under_srun, .by_hand = true, .data = "one has the wrong token");
}

struct table {
    atomic_int arrived;
    char place[2][4][1024];
};

static int gather(void *context, const void *own, void *all, size_t bytes) {
    static int round;
    const struct rank *self = context;
    struct table *table = self->data;
    CHECK(round < 2 && bytes <= sizeof table->place[0][0]);
    memcpy(table->place[round][self->rank], own, bytes);
    for (table->arrived++; table->arrived < (round + 1) * self->size;)
        sleep_for(0.001);
    for (int rank = 0; rank < self->size; rank++)
        memcpy((char *)all + (size_t)rank * bytes, table->place[round][rank], bytes);
    round++;
    return 0;
}

static void adopt(struct rank *self) {
    OK(cliq_comm_adopt(gather, self, self->rank, self->size, NULL, &self->comm));
    check_sum(self);
}

TEST(callers_on_different_hosts_are_adopted) {
    RUN(4, adopt, .by_hand = true, .data = allocate_shared(sizeof(struct table)));
}

/* ---- Addresses ---- */

static void come_by_loopback(struct rank *self) {
    struct cq_id id;
    struct cq_venue venue;
    OK(cq_id_unpack(&self->id, &id, &venue));
    if (host_of(self->rank, self->size) == 0) {
        venue.ip[0] = cq_loopback_ip;
        venue.addresses = 1;
    }
    cq_id_pack(&id, &venue, &self->id);
}

static void name_an_interface(struct rank *self) {
    const char *name = self->data;
    if (self->rank == 0)
        setenv("CLIQ_INTERFACE", name, 1);
    const cliq_status status = cliq_comm_create(&self->id, self->rank, self->size,
                                                &(cliq_options){sizeof(cliq_options), 3}, &self->comm);
    if (strstr(name, "rea"))
        OK(status);
    else if (strcmp(name, "decoy") != 0)
        REFUSED(status, "rank 0", "CLIQ_INTERFACE", name);
    else if (self->rank == 1)
        EXPECT(status, CLIQ_ERR_SYSTEM, "rank 0 at 198.51.100.1", "CLIQ_INTERFACE");
    else
        CHECK(status != CLIQ_OK);
}

TEST(the_address_that_reached_the_first_host_is_advertised) {
    RUN(4, check_sum, .before = come_by_loopback);
    RUN(2, name_an_interface, .by_hand = true, .data = "ib0, rea\r");
    RUN(2, name_an_interface, .by_hand = true, .data = "nothing");
    RUN(2, name_an_interface, .by_hand = true, .data = "decoy");
}

static void disagree_on_size(struct rank *self) {
    EXPECT(cliq_comm_create(&self->id, self->rank, self->size + self->rank, NULL, &self->comm),
           CLIQ_ERR_MISMATCH, "size 2", "size 3");
}

static void lack_a_rank(struct rank *self) {
    EXPECT(cliq_comm_create(&self->id, self->rank, 3, &(cliq_options){sizeof(cliq_options), 1}, &self->comm),
           CLIQ_ERR_TIMEOUT, "rank 2 did not join");
}

TEST(set_up_fails_on_all_hosts_alike) {
    RUN(2, disagree_on_size, .by_hand = true);
    RUN(2, lack_a_rank, .by_hand = true);
}

/* ---- Strangers ---- */

/* Leaves more silent callers at each of this host's ports than a door holds, and some that talk nonsense. */
static void pester_own_ports(void) {
    uint64_t state = 1;
    FILE *sockets = fopen("/proc/thread-self/net/tcp6", "re");
    char line[256];
    uint16_t ports[8];
    size_t count = 0;
    CHECK(sockets);
    while (fgets(line, sizeof line, sockets) && count < COUNT_OF(ports)) {
        if (strstr(line, ":0000 0A "))
            ports[count++] = (uint16_t)strtoul(strchr(strchr(line, ':') + 1, ':') + 1, NULL, 16);
    }
    CHECK(fclose(sockets) == 0 && count > 0);
    for (size_t call = 0; call < count * (CQ_MOST_CALLERS + 40); call++) {
        uint64_t noise[100];
        int connection;
        for (size_t i = 0; i < COUNT_OF(noise); i++)
            noise[i] = random_next(&state);
        CHECK(cq_net_dial((struct cq_endpoint){cq_loopback_ip, ports[call % count]}, &connection) == 0);
        if (call / count % 8 == 0)
            cq_net_write(connection, noise, random_size(&state, sizeof noise), cq_deadline(CQ_SECOND));
    }
}

static void pester_the_desk(struct rank *self) {
    if (self->rank == 0)
        pester_own_ports();
}

static void connect_past_strangers(struct rank *self) {
    cliq_comm *copy;
    pester_the_desk(self);
    OK(cliq_comm_dup(self->comm, NULL, &copy));
    OK(cliq_comm_free(self->comm));
    self->comm = copy;
    check_sum(self);
}

TEST(strangers_are_dropped_and_delay_nobody) {
    const double start = seconds_now();
    RUN(4, connect_past_strangers, .before = pester_the_desk);
    CHECK(seconds_now() - start < 20);
}

/* ---- Many ranks. Threads stand for them, and do no more than visit the desk. ---- */

enum { CROWD = 4096, CROWD_PROCESSES = 16 };

static void *visit(void *argument) {
    const struct cq_seat *seat = argument;
    struct cq_card *cards = allocate(CROWD * sizeof *cards);
    OK(cq_desk_visit(seat, CLIQ_OK, (uint16_t)(seat->rank + 1), cards));
    for (int rank = 0; rank < CROWD; rank++)
        CHECK(cards[rank].endpoint.port == rank + 1);
    free(cards);
    return NULL;
}

static void be_part_of_the_crowd(struct rank *self) {
    enum { EACH = CROWD / CROWD_PROCESSES };
    static struct cq_seat seats[EACH];
    pthread_t threads[EACH];
    for (int i = 0; i < EACH; i++) {
        seats[i] = (struct cq_seat){.rank = self->rank * EACH + i, .size = CROWD, .timeout = 100 * CQ_SECOND};
        OK(cq_id_unpack(&self->id, &seats[i].id, &seats[i].venue));
        CHECK(pthread_create(&threads[i], NULL, visit, &seats[i]) == 0);
    }
    for (int i = 0; i < EACH; i++)
        CHECK(pthread_join(threads[i], NULL) == 0);
}

TEST(the_desk_serves_4096_ranks_with_1024_descriptors) {
    CHECK(setrlimit(RLIMIT_NOFILE, &(struct rlimit){1024, 1024}) == 0);
    RUN(CROWD_PROCESSES, be_part_of_the_crowd, .by_hand = true);
}
