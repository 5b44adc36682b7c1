/* The packed forms in which a rank tells others' kernels of its call and its buffers. */
#include "device/kernels/protocol.h"
#include "support/harness.h"

#define ANCHOR UINT64_C(0x7f1234000000)

static uint64_t random_location(uint64_t *state) {
    const uint64_t distance = random_size(state, UINT64_C(1) << 46);
    if (random_below(state, 3) == 0)
        return 2 * distance;
    if (random_below(state, 2))
        return 2 * (random_below(state, 2) ? ANCHOR + distance : ANCHOR - distance);
    return cq_in_segment((uint32_t)random_size(state, (1 << CQ_TAG_BITS) - 1),
                         cq_bits(distance, 0, CQ_OFFSET_BITS));
}

TEST(tickets_keep_every_bit) {
    uint64_t state = 5;
    int wide = 0;
    for (int trial = 0; trial < 100000; trial++) {
        struct cq_device_call call = {{0}};
        call.word[CQ_CALL_COUNT] = random_size(&state, (UINT64_C(1) << 48) - 1);
        call.word[CQ_CALL_WHAT] = random_size(&state, 1 << 20);
        call.word[CQ_CALL_IN] = random_location(&state);
        call.word[CQ_CALL_OUT] = random_location(&state);
        call.word[CQ_CALL_LOW + trial % 2] = trial % 5 ? 0 : random_size(&state, UINT32_MAX);
        struct cq_ticket ticket = cq_ticket_pack(call, ANCHOR);
        const bool is_wide = ticket.word[0] & CQ_TICKET_IS_WIDE;
        CHECK(ticket.word[0] & CQ_FULL);
        wide += is_wide;
        for (int i = cq_ticket_length(ticket.word[0]); i < CQ_TICKET_WORDS; i++)
            ticket.word[i] = random_next(&state); /* left over from an earlier call */
        const struct cq_device_call unpacked = cq_ticket_unpack(ticket, ANCHOR);
        CHECK(memcmp(&unpacked, &call, sizeof call) == 0);
    }
    CHECK(wide > 1000 && wide < 99000);
}

TEST(the_drivers_usual_addresses_keep_a_ticket_narrow) {
    const struct cq_device_call call = {
        {1000, 1, 2 * UINT64_C(0x302000000), 2 * (ANCHOR - (UINT64_C(1) << 38))}};
    CHECK(cq_ticket_length(cq_ticket_pack(call, ANCHOR).word[0]) == 2);
}

TEST(a_mapping_serves_only_its_own_tag) {
    const uint32_t tag = 3 * CQ_SEGMENTS + 7;
    CHECK(cq_mapped_at(cq_mapping(tag, ANCHOR), tag) == ANCHOR);
    CHECK(cq_mapped_at(cq_mapping(tag, ANCHOR), tag + CQ_SEGMENTS) == 0);
    CHECK(cq_mapped_at(0, 0) == 0 && cq_mapped_at(~(uint64_t)tag, tag) == 0);
}
