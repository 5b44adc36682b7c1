/* Sending, receiving and probing. */
#include "api/request.h"

static void complete(struct cq_transfer *transfer, cliq_status status, const char *explanation) {
    cq_request_complete((cliq_request *)((char *)transfer - offsetof(cliq_request, transfer)), status,
                        explanation);
}

CQ_INLINE cliq_status check_data(const cliq_comm *comm, const void *data, size_t bytes,
                                 const char *bytes_name, cliq_when when) {
    CQ_TRY(cq_check_when(comm, when));
    CQ_REQUIRE(data || bytes == 0, "data is NULL, but %s is %zu", bytes_name, bytes);
    if (CQ_UNLIKELY(when.kind == CLIQ_WHEN_STREAM || (bytes && cq_is_on_gpu(comm, data))))
        return CQ_FAIL(CLIQ_ERR_UNSUPPORTED,
                       "messages take neither a stream nor device memory; copy to the host");
    return CLIQ_OK;
}

CQ_INLINE cliq_status check_pattern(const cliq_comm *comm, int from, int tag) {
    CQ_REQUIRE(tag >= CLIQ_ANY_TAG, "tag is %d; give 0 or more, or CLIQ_ANY_TAG", tag);
    return from == CLIQ_ANY_SOURCE ? CLIQ_OK : cq_check_rank(comm, "from", from);
}

CQ_INLINE cliq_status start(cliq_comm *comm, enum cq_request_kind kind, struct cq_transfer *transfer,
                            cliq_message *claimed) {
    return kind == CQ_SEND_REQUEST ? cq_send(&comm->messages, transfer)
                                   : cq_receive(&comm->messages, transfer, claimed);
}

CQ_INLINE cliq_status run(cliq_comm *comm, enum cq_request_kind kind, struct cq_transfer *transfer,
                          cliq_message *claimed, cliq_when when) {
    if (when.kind == CLIQ_WHEN_NOW)
        return start(comm, kind, transfer, claimed);
    cliq_request *request;
    CQ_TRY(cq_request_create(comm, kind, sizeof *request, &request));
    request->transfer = *transfer;
    request->transfer.on_done = complete;
    const cliq_status status = start(comm, kind, &request->transfer, claimed);
    if (status == CLIQ_OK)
        *(cliq_request **)when.arg = request;
    else
        cq_request_destroy(request);
    return status;
}

static cliq_status send_message(cliq_comm *comm, const void *data, size_t bytes, int to, int tag,
                                cliq_when when) {
    CQ_TRY(check_data(comm, data, bytes, "bytes", when));
    CQ_REQUIRE(bytes < CQ_BEYOND_ANY_MEMORY, "bytes is %zu, more than any memory holds", bytes);
    CQ_TRY(cq_check_rank(comm, "to", to));
    CQ_REQUIRE(tag >= 0, "tag is %d; give 0 or more", tag);
    return run(comm, CQ_SEND_REQUEST, &(struct cq_transfer){.data = (char *)data, bytes, to, tag}, NULL,
               when);
}

cliq_status cliq_send(cliq_comm *comm, const void *data, size_t bytes, int to, int tag, cliq_when when) {
    return CQ_RESULT(send_message(comm, data, bytes, to, tag, when));
}

static cliq_status receive(cliq_comm *comm, void *data, size_t capacity, int from, int tag,
                           cliq_envelope *envelope, cliq_when when) {
    CQ_TRY(check_data(comm, data, capacity, "capacity", when));
    CQ_TRY(check_pattern(comm, from, tag));
    return run(comm, CQ_RECEIVE_REQUEST, &(struct cq_transfer){.data = data, capacity, from, tag, envelope},
               NULL, when);
}

cliq_status cliq_recv(cliq_comm *comm, void *data, size_t capacity, int from, int tag,
                      cliq_envelope *envelope, cliq_when when) {
    return CQ_RESULT(receive(comm, data, capacity, from, tag, envelope, when));
}

static cliq_status probe(cliq_comm *comm, int from, int tag, double seconds, cliq_envelope *envelope,
                         cliq_message **claimed) {
    CQ_REQUIRE(comm, "comm is NULL");
    CQ_TRY(check_pattern(comm, from, tag));
    CQ_TRY(cq_check_seconds(seconds));
    return cq_probe(&comm->messages, from, tag, cq_span(seconds), envelope, claimed);
}

cliq_status cliq_probe(cliq_comm *comm, int from, int tag, double seconds, cliq_envelope *envelope) {
    return CQ_RESULT(probe(comm, from, tag, seconds, envelope, NULL));
}

static cliq_status claim(cliq_comm *comm, int from, int tag, double seconds, cliq_envelope *envelope,
                         cliq_message **message) {
    CQ_REQUIRE(message, "message is NULL");
    *message = NULL;
    return probe(comm, from, tag, seconds, envelope, message);
}

cliq_status cliq_claim(cliq_comm *comm, int from, int tag, double seconds, cliq_envelope *envelope,
                       cliq_message **message) {
    return CQ_RESULT(claim(comm, from, tag, seconds, envelope, message));
}

static cliq_status receive_claimed(cliq_comm *comm, cliq_message **message, void *data, size_t capacity,
                                   cliq_when when) {
    CQ_TRY(check_data(comm, data, capacity, "capacity", when));
    CQ_REQUIRE(message && *message, "message is NULL; get one from cliq_claim");
    const cliq_status status =
        run(comm, CQ_RECEIVE_REQUEST, &(struct cq_transfer){.data = data, capacity}, *message, when);
    if (status == CLIQ_OK || status == CLIQ_ERR_TRUNCATED || cq_fault(&comm->group))
        *message = NULL;
    return status;
}

cliq_status cliq_recv_claimed(cliq_comm *comm, cliq_message **message, void *data, size_t capacity,
                              cliq_when when) {
    return CQ_RESULT(receive_claimed(comm, message, data, capacity, when));
}
