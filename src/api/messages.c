/* Sending, receiving and probing. */
#include <stdlib.h>

#include "api/request.h"
#include "device/copier.h"

/* ---- Device memory off a stream goes through a copy on the host, so that it matches like any message ----
 */

static cliq_status make_copy(cliq_comm *comm, enum cq_request_kind kind, struct cq_transfer *transfer,
                             void **device_data) {
    struct cq_device_buffer buffer;
    CQ_TRY(cq_buffer_inspect(comm->gpu, &comm->windows, "data", transfer->data, transfer->bytes, &buffer));
    if (buffer.facts.kind != CQ_DEVICE_MEMORY)
        return CLIQ_OK;
    char *copy = buffer.address ? malloc(buffer.bytes) : NULL;
    if (!copy)
        return cq_fail_memory("a copy of device memory");
    transfer->data = copy;
    const cliq_status status = kind == CQ_SEND_REQUEST
                                   ? cq_gpu_download(comm->gpu, transfer->data, buffer.address, buffer.bytes)
                                   : CLIQ_OK;
    if (status == CLIQ_OK)
        *device_data = buffer.address;
    else
        free(transfer->data);
    return status;
}

/* Returns `status`, unless the data cannot be delivered. */
static cliq_status drop_copy(const cliq_comm *comm, enum cq_request_kind kind,
                             const struct cq_transfer *transfer, void *device_data, cliq_status status) {
    const bool has_arrived =
        kind == CQ_RECEIVE_REQUEST && (status == CLIQ_OK || status == CLIQ_ERR_TRUNCATED);
    const cliq_status copied =
        cq_gpu_upload(comm->gpu, device_data, transfer->data,
                      has_arrived ? cq_min(transfer->envelope.bytes, transfer->bytes) : 0);
    free(transfer->data);
    return copied == CLIQ_OK ? status : copied;
}

static void complete(struct cq_transfer *transfer, cliq_status status, const char *explanation) {
    cliq_request *request = (cliq_request *)((char *)transfer - offsetof(cliq_request, transfer));
    const cliq_status outcome =
        request->device_data ? drop_copy(request->comm, request->kind, transfer, request->device_data, status)
                             : status;
    cq_request_complete(request, outcome, outcome == status ? explanation : cq_error());
}

/* ---- On a stream ---- */

static cliq_status queue(cliq_comm *comm, enum cq_request_kind kind, const struct cq_transfer *transfer,
                         void *stream) {
    struct cq_stream_message message = {
        .stream = stream, .peer = transfer->peer, .tag = transfer->tag, .is_send = kind == CQ_SEND_REQUEST};
    if (!comm->has_streams)
        return cq_fail_no_streams(comm);
    CQ_REQUIRE(transfer->peer != CLIQ_ANY_SOURCE,
               "from is CLIQ_ANY_SOURCE, but a receive on a stream names its source");
    CQ_TRY(cq_streams_check_call(&comm->streams, &(struct cq_call){0}));
    CQ_TRY(cq_buffer_inspect(comm->gpu, &comm->windows, "data", transfer->data, transfer->bytes,
                             &message.buffer));
    CQ_TRY(cq_buffer_check_reach(comm->gpu, "data", &message.buffer, stream));
    CQ_TRY(cq_queue_message(comm, &message));
    if (transfer->envelope_out)
        *transfer->envelope_out = (cliq_envelope){transfer->peer, transfer->tag, transfer->bytes};
    return CLIQ_OK;
}

/* ---- The calls ---- */

CQ_INLINE cliq_status check_data(const cliq_comm *comm, const void *data, size_t bytes,
                                 const char *bytes_name, cliq_when when) {
    CQ_TRY(cq_check_when(comm, when));
    CQ_REQUIRE(data || bytes == 0, "data is NULL, but %s is %zu", bytes_name, bytes);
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

static cliq_status start_in_background(cliq_comm *comm, enum cq_request_kind kind,
                                       const struct cq_transfer *transfer, cliq_message *claimed,
                                       void *device_data, cliq_request **result) {
    cliq_request *request;
    CQ_TRY(cq_request_create(comm, kind, sizeof *request, &request));
    request->transfer = *transfer;
    request->transfer.on_done = complete;
    request->device_data = device_data;
    request->message =
        cq_diary_message(kind == CQ_SEND_REQUEST ? CQ_SENDS : CQ_RECEIVES, transfer->peer, transfer->tag);
    const cliq_status status = start(comm, kind, &request->transfer, claimed);
    if (status == CLIQ_OK)
        *result = request;
    else
        cq_request_destroy(request);
    return status;
}

CQ_INLINE cliq_status run(cliq_comm *comm, enum cq_request_kind kind, struct cq_transfer *transfer,
                          cliq_message *claimed, cliq_when when) {
    const enum cq_message_call what = kind == CQ_SEND_REQUEST ? CQ_SENDS : CQ_RECEIVES;
    const bool blocks = when.kind == CLIQ_WHEN_NOW;
    void *device_data = NULL;
    if (!blocks)
        cq_trace_begin(
            comm->group.trace,
            (struct cq_traced){CQ_TRACED_POSTING,
                               {transfer->bytes, cq_diary_message(what, transfer->peer, transfer->tag)}});
    if (when.kind == CLIQ_WHEN_STREAM)
        return queue(comm, kind, transfer, when.arg);
    if (comm->gpu)
        CQ_TRY(make_copy(comm, kind, transfer, &device_data));
    if (blocks)
        cq_wait_begin(comm, what, transfer->peer, transfer->tag, transfer->bytes);
    const cliq_status status =
        blocks ? cq_wait_end(comm, start(comm, kind, transfer, claimed))
               : start_in_background(comm, kind, transfer, claimed, device_data, when.arg);
    return device_data && (blocks || status != CLIQ_OK) ? drop_copy(comm, kind, transfer, device_data, status)
                                                        : status;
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
    if (seconds != 0)
        cq_wait_begin(comm, CQ_PROBES, from, tag, 0);
    const cliq_status status = cq_probe(&comm->messages, from, tag, cq_span(seconds), envelope, claimed);
    return seconds != 0 ? cq_wait_end(comm, status) : status;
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
    CQ_REQUIRE(when.kind != CLIQ_WHEN_STREAM, "when is a stream, but the message was not sent on one");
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
