#include "link/matching.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

cliq_message *cq_matching_find(struct cq_matching *matching, int from, int tag, bool claim) {
    cliq_message *message = cq_find_unexpected(matching, from, tag, claim);
    if (message && claim)
        cq_append(&matching->claimed, message);
    return message;
}

cliq_status cq_matching_check_claim(const struct cq_matching *matching, const cliq_message *message) {
    const struct cq_node *node = matching->claimed.first;
    while (node && (const void *)node != message)
        node = node->next;
    if (message && !node)
        return CQ_FAIL(CLIQ_ERR_ARGUMENT,
                       "message was not set aside on this communicator, or has been received");
    return CLIQ_OK;
}

void cq_matching_drop_messages(struct cq_matching *matching) {
    while (matching->unexpected.first)
        free(cq_take_first(&matching->unexpected));
    while (matching->claimed.first)
        free(cq_take_first(&matching->claimed));
}

void cq_transfer_explain(const struct cq_group *group, bool is_closed, const struct cq_transfer *transfer,
                         char text[CQ_MESSAGE_MAX]) {
    const cliq_fault *fault = cq_fault(group);
    if (transfer->status == CLIQ_ERR_TRUNCATED)
        snprintf(text, CQ_MESSAGE_MAX,
                 "the message from rank %d with tag %d has %zu bytes, but capacity is %zu; probe for its "
                 "size first",
                 transfer->envelope.source, transfer->envelope.tag, transfer->envelope.bytes,
                 transfer->bytes);
    else if (transfer->status == CLIQ_ERR_CANCELLED || !fault)
        snprintf(text, CQ_MESSAGE_MAX, is_closed ? "the communicator was freed first" : "it was cancelled");
    else
        memcpy(text, fault->message, CQ_MESSAGE_MAX);
}

cliq_status cq_transfer_outcome(const struct cq_group *group, bool is_closed,
                                const struct cq_transfer *transfer) {
    char explanation[CQ_MESSAGE_MAX];
    if (transfer->status == CLIQ_OK)
        return CLIQ_OK;
    cq_transfer_explain(group, is_closed, transfer, explanation);
    return CQ_FAIL(transfer->status, "%s", explanation);
}

void cq_transfer_report(const struct cq_group *group, bool is_closed, struct cq_transfer *transfer) {
    char explanation[CQ_MESSAGE_MAX];
    explanation[0] = '\0';
    if (transfer->status != CLIQ_OK)
        cq_transfer_explain(group, is_closed, transfer, explanation);
    transfer->on_done(transfer, transfer->status, explanation);
}
