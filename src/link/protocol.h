/* Matching messages and moving them through the rings. Nothing here waits; all is called under the lock. */
#pragma once

#include "link/messages.h"

void cq_protocol_send(struct cq_messages *messages, struct cq_transfer *transfer);
void cq_protocol_receive(struct cq_messages *messages, struct cq_transfer *transfer, cliq_message *claimed);

/* Reads and writes a bounded amount, and stops reading once `goal` (which may be NULL) is done. Returns
 * whether anything moved. */
bool cq_protocol_move(struct cq_messages *messages, const struct cq_transfer *goal);

/* Ends a receive that has not met its message. */
void cq_protocol_cancel(struct cq_messages *messages, struct cq_transfer *transfer);
/* Ends every transfer, and drops every message. */
void cq_protocol_fail_all(struct cq_messages *messages, cliq_status status);
