/* A host that drops off the network. It runs under tests/on-hosts, whose network it spoils. */
#include <stdlib.h>

#include "support/ranks.h"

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
