/* The campaign on host memory, and the failure of each call to the system in turn. */
#include <stdlib.h>

#include "faults/campaign.h"
#include "faults/failing.h"
#include "support/ranks.h"

static void audit(void (*take_part)(void)) {
    const int descriptors = count_entries("/proc/self/fd");
    const struct holdings before = holdings();
    take_part();
    CHECK(holdings().allocations == before.allocations && holdings().threads == before.threads);
    CHECK(count_entries("/proc/self/fd") == descriptors);
}

static struct campaign on_host(void) {
    return (struct campaign){run_workload,
                             audit,
                             .fail_call = fail_call,
                             .trials = uses_network() ? 20 : 100,
                             .most_ranks = unless_emulated(6, 3),
                             .most_steps = unless_emulated(30, 4),
                             .short_timeout = unless_emulated(150, 2000) / 1e3,
                             .stride = unless_emulated(2, 100) / 1e3};
}

TEST(random_harm_at_random_moments) {
    const struct campaign campaign = on_host();
    run_campaign(&campaign);
}

static void fail_in_one_way(struct rank *way) {
    const struct campaign campaign = on_host();
    fail_each_call(&campaign, way->rank % 2, way->rank / 2);
}

/* On either rank, in shared memory and over TCP. The four mostly wait, so they run side by side. */
TEST(each_allocation_and_system_call_fails_in_turn) {
    RUN(4, fail_in_one_way, .by_hand = true);
}

static void die_as_one_rank(struct rank *victim) {
    struct campaign campaign = on_host();
    campaign.fail_call = die_at_call;
    die_at_each_call(&campaign, victim->rank);
}

TEST(a_death_at_each_point_of_set_up_is_named_on_all_hosts) {
    CHECK_THAT(getenv("TEST_HOSTS"), "this case runs under tests/on-hosts");
    RUN(4, die_as_one_rank, .by_hand = true);
}
