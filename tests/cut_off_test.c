/* Ranks that vanish at awkward times. It runs under tests/on-hosts, whose network its last case spoils. */
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <signal.h>
#include <stddef.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/syscall.h>

#include "boot/desk.h"
#include "support/ranks.h"

static void kill_self(int signal) {
    (void)signal;
    raise(SIGKILL);
}

/* At its first such system call whose argument has that value. */
static void die_at(unsigned call, unsigned argument, unsigned value) {
    struct sock_filter rules[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, call, 0, 3),
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, (unsigned)offsetof(struct seccomp_data, args) + 8 * argument),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, value, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_TRAP),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW)};
    signal(SIGSYS, kill_self);
    CHECK(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0 &&
          prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){COUNT_OF(rules), rules}) == 0);
}

/* A rank makes its first Unix socket after all hosts have met, to meet its own host's ranks. */
static void die_between_the_meetings(struct rank *self) {
    const int victim = *(int *)self->data;
    const double start = seconds_now();
    if (self->rank == victim)
        die_at(SYS_socket, 0, AF_UNIX);
    EXPECT(cliq_comm_create(&self->id, self->rank, self->size, NULL, &self->comm), CLIQ_ERR_PEER,
           rank_text(victim));
    CHECK(seconds_now() - start < 30); /* half of the deadline */
}

TEST(a_death_during_set_up_ends_it_on_all_hosts) {
    for (int victim = 0; victim < 4; victim++)
        RUN(4, die_between_the_meetings, .by_hand = true, .victims = UINT64_C(1) << victim, .data = &victim);
}

/* Rank 3 never comes, so only the desk can tell. */
static void die_at_the_desk(struct rank *self) {
    const double start = seconds_now();
    if (self->rank == 2)
        die_at(SYS_recvfrom, 2, sizeof(struct cq_desk_reply));
    EXPECT(cliq_comm_create(&self->id, self->rank, 4, NULL, &self->comm), CLIQ_ERR_PEER, "rank 2 ended");
    CHECK(seconds_now() - start < 30);
}

TEST(a_death_in_the_waiting_room_ends_set_up) {
    RUN(3, die_at_the_desk, .by_hand = true, .victims = 1 << 2);
}

static void make_id_and_exit(struct rank *self) {
    OK(cliq_id_create(&(cliq_options){sizeof(cliq_options), .flags = CLIQ_ACROSS_HOSTS}, self->data));
}

static void call_in_vain(struct rank *self) {
    const double start = seconds_now();
    EXPECT(cliq_comm_create(self->data, self->rank, self->size, NULL, &self->comm), CLIQ_ERR_PEER,
           "kept the rendezvous ended");
    CHECK(seconds_now() - start < 30);
}

TEST(the_end_of_an_ids_maker_is_seen_by_ranks_that_never_reached_it) {
    cliq_id *id = allocate_shared(sizeof *id);
    RUN(1, make_id_and_exit, .by_hand = true, .data = id);
    RUN(2, call_in_vain, .by_hand = true, .data = id);
}

/* Ranks 0 and 1 share a host. Nothing moves on the quiet communicator. */
static void sum_until_cut_off(struct rank *self) {
    static float buffer[400000];
    cliq_comm *quiet, *rest;
    cliq_request *request;
    OK(cliq_comm_dup(self->comm, NULL, &quiet));
    OK(cliq_recv(quiet, NULL, 0, self->rank == 2 ? 0 : 2, 0, NULL, cliq_async(&request)));
    cliq_status status = cliq_barrier(self->comm, CLIQ_NOW);
    const double start = seconds_now();
    for (int round = 0; status == CLIQ_OK; round++) {
        if (round == 3 && self->rank == 2)
            CHECK(system("ip link set real down") == 0); /* NOLINT(cert-env33-c) */
        status = cliq_allreduce(self->comm, buffer, buffer, COUNT_OF(buffer), CLIQ_F32, CLIQ_SUM, CLIQ_NOW);
    }
    EXPECT(status, CLIQ_ERR_PEER, self->rank == 2 ? "rank" : "rank 2");
    EXPECT(cliq_wait(&request, CLIQ_FOREVER), CLIQ_ERR_PEER, self->rank == 2 ? "rank" : "rank 2");
    CHECK(seconds_now() - start < 30); /* half of the deadline */
    OK(cliq_comm_free(quiet));

    status = cliq_comm_shrink(self->comm, NULL, 0, NULL, &rest);
    if (self->rank == 2) {
        EXPECT(status, CLIQ_ERR_PEER, "majority");
        return;
    }
    OK(status);
    CHECK(cliq_size(rest) == 2);
    OK(cliq_barrier(rest, CLIQ_NOW));
    OK(cliq_comm_free(rest));
}

TEST(a_host_that_drops_off_the_network_is_noticed_and_the_majority_goes_on) {
    CHECK(getenv("TEST_HOSTS"));
    RUN(3, sum_until_cut_off);
}
