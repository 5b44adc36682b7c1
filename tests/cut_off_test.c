/* Ranks that vanish at awkward times. It runs under tests/on-hosts, whose network its last case spoils. */
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <signal.h>
#include <stddef.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/syscall.h>

#include "support/ranks.h"

static void kill_self(int signal) {
    (void)signal;
    raise(SIGKILL);
}

/* A rank makes its first Unix socket after all hosts have met, to meet its own host's ranks. */
static void die_between_the_meetings(struct rank *self) {
    struct sock_filter rules[] = {BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
                                  BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_socket, 0, 3),
                                  BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, args)),
                                  BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, AF_UNIX, 0, 1),
                                  BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_TRAP),
                                  BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW)};
    const int victim = *(int *)self->data;
    const double start = seconds_now();
    if (self->rank == victim) {
        signal(SIGSYS, kill_self);
        CHECK(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0 &&
              prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){COUNT_OF(rules), rules}) == 0);
    }
    EXPECT(cliq_comm_create(&self->id, self->rank, self->size, NULL, &self->comm), CLIQ_ERR_PEER,
           self->rank / 2 == victim / 2 ? rank_text(victim) : "rank");
    CHECK(seconds_now() - start < 30); /* half of the deadline */
}

TEST(a_death_during_set_up_ends_it_on_all_hosts) {
    for (int victim = 0; victim < 4; victim += 3)
        RUN(4, die_between_the_meetings, .by_hand = true, .victims = UINT64_C(1) << victim, .data = &victim);
}

static void sum_until_cut_off(struct rank *self) {
    static float buffer[400000];
    cliq_status status = cliq_barrier(self->comm, CLIQ_NOW);
    const double start = seconds_now();
    for (int round = 0; status == CLIQ_OK; round++) {
        if (round == 3 && self->rank == 1)
            CHECK(system("ip link set real down") == 0); /* NOLINT(cert-env33-c) */
        status = cliq_allreduce(self->comm, buffer, buffer, COUNT_OF(buffer), CLIQ_F32, CLIQ_SUM, CLIQ_NOW);
    }
    EXPECT(status, CLIQ_ERR_PEER, rank_text(!self->rank));
    CHECK(seconds_now() - start < 30); /* half of the deadline */
}

TEST(a_host_that_drops_off_the_network_is_noticed) {
    CHECK(getenv("TEST_HOSTS"));
    RUN(2, sum_until_cut_off);
}
