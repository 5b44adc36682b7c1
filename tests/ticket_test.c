/* The packed form in which a process hands its call to another's kernel. */
#include "device/kernels/protocol.h"
#include "support/harness.h"

TEST(tickets_keep_every_bit) {
    uint64_t state = 5;
    int wide = 0;
    for (int trial = 0; trial < 100000; trial++) {
        struct cq_device_call call;
        call.word[CQ_CALL_COUNT] = random_size(&state, (UINT64_C(1) << 50) - 1);
        call.word[CQ_CALL_WHAT] = random_below(&state, 1 << 14);
        call.word[CQ_CALL_IN] = random_size(&state, INT64_MAX);
        call.word[CQ_CALL_OUT] = random_size(&state, INT64_MAX);
        struct cq_ticket ticket = cq_ticket_pack(call);
        CHECK(ticket.word[0] & CQ_FULL);
        if (ticket.word[0] & CQ_TICKET_IS_WIDE)
            wide++;
        else
            ticket.word[2] = random_next(&state); /* left over from an earlier call */
        const struct cq_device_call unpacked = cq_ticket_unpack(ticket);
        CHECK(memcmp(&unpacked, &call, sizeof call) == 0);
    }
    CHECK(wide > 1000 && wide < 99000);
}
