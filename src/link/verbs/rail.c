/* Work on a rail. A request's id is its number. Only the last of a batch asks for a completion, and only if
 * somebody waits, or a quarter of the queue or of the ring has gone by; that completion stands for all before
 * it. */
#include "link/verbs/rail.h"

#include <endian.h>

#include "base/copy.h"

#define RECEIVE_MARK (UINT64_C(1) << 63)

static bool is_broken(const struct cq_rail *rail) {
    return rail->post_error || rail->work_error != IBV_WC_SUCCESS;
}

static struct cq_work_record *record_of(struct cq_rail *rail, uint64_t number) {
    return &rail->records[number % rail->adapter->depth];
}

/* ---- Staging ---- */

static bool has_room(const struct cq_rail *rail) {
    return rail->staged - rail->completed < rail->adapter->depth && !is_broken(rail);
}

/* Cuts `*bytes` down to what the ring has free in one piece. */
static char *take_from_ring(struct cq_rail *rail, size_t *bytes) {
    const size_t at = rail->ring_taken % rail->ring_bytes;
    const size_t vacant = rail->ring_bytes - (rail->ring_taken - rail->ring_freed);
    *bytes = cq_min(cq_min(*bytes, rail->ring_bytes / 4), cq_min(vacant, rail->ring_bytes - at));
    rail->ring_taken += cq_round_up(*bytes, CQ_LINE);
    return rail->memory + at;
}

static struct ibv_send_wr *add_request(struct cq_rail *rail, enum ibv_wr_opcode opcode, struct ibv_sge piece,
                                       struct cq_work_record record) {
    if (rail->batched == CQ_BATCH)
        cq_rail_post(rail);
    const int place = rail->batched++;
    rail->pieces[place] = piece;
    rail->batch[place] =
        (struct ibv_send_wr){rail->staged,     NULL,   &rail->pieces[place],
                             piece.length > 0, opcode, rail->wants_fence ? IBV_SEND_FENCE : 0U};
    if (place > 0)
        rail->batch[place - 1].next = &rail->batch[place];
    record.ring_end = rail->ring_taken;
    *record_of(rail, rail->staged++) = record;
    rail->wants_fence = false;
    rail->wants_signal |= record.owner != NULL;
    return &rail->batch[place];
}

static struct ibv_send_wr *add_empty_write(struct cq_rail *rail, void *owner) {
    return add_request(rail, IBV_WR_RDMA_WRITE, (struct ibv_sge){0}, (struct cq_work_record){.owner = owner});
}

static void aim(struct ibv_send_wr *request, const struct cq_work *work) {
    if (work->kind == CQ_RDMA_WRITE || work->kind == CQ_RDMA_READ) {
        request->wr.rdma.remote_addr = work->address;
        request->wr.rdma.rkey = work->remote_key;
    } else {
        request->wr.atomic.remote_addr = work->address;
        request->wr.atomic.rkey = work->remote_key;
        request->wr.atomic.compare_add = work->kind == CQ_RDMA_ADD ? work->operand : work->expected;
        request->wr.atomic.swap = work->operand;
    }
}

size_t cq_rail_stage(struct cq_rail *rail, const struct cq_work *work) {
    static const enum ibv_wr_opcode opcodes[] = {IBV_WR_RDMA_WRITE, IBV_WR_RDMA_READ,
                                                 IBV_WR_ATOMIC_FETCH_AND_ADD, IBV_WR_ATOMIC_CMP_AND_SWP};
    size_t bytes = has_room(rail) ? cq_min(work->bytes, rail->longest_message) : 0;
    char *local = work->local_key ? work->data : take_from_ring(rail, &bytes);
    if (bytes == 0)
        return 0;
    struct cq_work_record record = {.owner = work->owner, .kept = local, .bytes = bytes};
    if (!work->local_key && work->kind == CQ_RDMA_WRITE)
        cq_copy(local, work->data, bytes);
    else if (!work->local_key)
        record.result = work->data;
    const struct ibv_sge piece = {(uintptr_t)local, (uint32_t)bytes,
                                  work->local_key ? *work->local_key : rail->region->lkey};
    struct ibv_send_wr *request = add_request(rail, opcodes[work->kind], piece, record);
    aim(request, work);
    if (work->kind == CQ_RDMA_WRITE && bytes <= rail->inline_most && !work->is_on_device)
        request->send_flags |= IBV_SEND_INLINE;
    return bytes;
}

size_t cq_rail_stage_bytes(struct cq_rail *rail, const struct iovec *parts, size_t count) {
    size_t total = 0;
    for (size_t i = 0; i < count; i++)
        total += parts[i].iov_len;
    size_t done = 0;
    for (size_t bytes, offset = 0; done < total && has_room(rail); done += bytes) {
        bytes = cq_min(total - done, rail->slot_bytes);
        char *kept = take_from_ring(rail, &bytes);
        if (bytes == 0)
            break;
        for (size_t filled = 0, some; filled < bytes; filled += some, offset += some) {
            for (; offset == parts->iov_len; offset = 0)
                parts++;
            some = cq_min(bytes - filled, parts->iov_len - offset);
            cq_copy(kept + filled, (const char *)parts->iov_base + offset, some);
        }
        add_request(rail, IBV_WR_SEND, (struct ibv_sge){(uintptr_t)kept, (uint32_t)bytes, rail->region->lkey},
                    (struct cq_work_record){0})
            ->send_flags |= bytes <= rail->inline_most ? IBV_SEND_INLINE : 0U;
        if (rail->ring_taken - rail->ring_signalled >= rail->ring_bytes / 4) /* so the card works meanwhile */
            cq_rail_post(rail);
    }
    return done;
}

bool cq_rail_stage_notice(struct cq_rail *rail, uint32_t notice) {
    struct ibv_send_wr *request = rail->batched ? &rail->batch[rail->batched - 1] : NULL;
    if (!request || request->opcode != IBV_WR_RDMA_WRITE || rail->wants_fence)
        request = has_room(rail) ? add_empty_write(rail, NULL) : NULL;
    if (request) {
        request->opcode = IBV_WR_RDMA_WRITE_WITH_IMM;
        request->imm_data = htobe32(notice);
    }
    return request;
}

bool cq_rail_stage_marker(struct cq_rail *rail, void *owner) {
    return has_room(rail) && add_empty_write(rail, owner);
}

void cq_rail_fence(struct cq_rail *rail) {
    rail->wants_fence = true;
}

void cq_rail_post(struct cq_rail *rail) {
    if (rail->batched == 0)
        return;
    if (rail->wants_signal || rail->staged - rail->signalled >= rail->adapter->depth / 4 ||
        rail->ring_taken - rail->ring_signalled >= rail->ring_bytes / 4) {
        rail->batch[rail->batched - 1].send_flags |= IBV_SEND_SIGNALED;
        rail->signalled = rail->staged;
        rail->ring_signalled = rail->ring_taken;
    }
    /* Room has been counted, so a refusal is final. The requests before the refused one are in flight. */
    struct ibv_send_wr *refused = NULL;
    if (!is_broken(rail) && (rail->post_error = ibv_post_send(rail->pair, rail->batch, &refused)) && refused)
        rail->staged = refused->wr_id;
    rail->batched = 0;
    rail->wants_signal = false;
}

bool cq_rail_settle(struct cq_rail *rail) {
    if (rail->signalled < rail->staged && (rail->batched || has_room(rail))) {
        if (rail->batched == 0)
            add_empty_write(rail, NULL);
        rail->wants_signal = true;
        cq_rail_post(rail);
    }
    return rail->completed == rail->staged && !is_broken(rail);
}

void cq_rail_disown(struct cq_rail *rail) {
    for (uint64_t number = rail->completed; number < rail->staged; number++)
        *record_of(rail, number) = (struct cq_work_record){record_of(rail, number)->ring_end};
}

/* ---- Completions ---- */

static char *slot_of(const struct cq_rail *rail, size_t slot) {
    return rail->memory + rail->ring_bytes + slot * rail->slot_bytes;
}

int cq_rail_post_receive(const struct cq_rail *rail, size_t slot) {
    struct ibv_sge piece = {(uintptr_t)slot_of(rail, slot), (uint32_t)rail->slot_bytes, rail->region->lkey};
    return ibv_post_recv(rail->pair, &(struct ibv_recv_wr){RECEIVE_MARK | slot, NULL, &piece, 1},
                         &(struct ibv_recv_wr *){NULL});
}

static void retire(struct cq_rail *rail, uint64_t last, const struct cq_rail_listener *listener,
                   void *context) {
    while (rail->completed <= last) {
        const struct cq_work_record record = *record_of(rail, rail->completed++);
        if (record.result)
            cq_copy(record.result, record.kept, record.bytes);
        rail->ring_freed = record.ring_end;
        if (record.owner)
            listener->complete(context, record.owner);
    }
}

static void hear(struct cq_rail *rail, const struct ibv_wc *news, const struct cq_rail_listener *listener,
                 void *context) {
    const size_t slot = news->wr_id & ~RECEIVE_MARK;
    if (news->opcode == IBV_WC_RECV_RDMA_WITH_IMM)
        listener->hear_notice(context, be32toh(news->imm_data));
    else
        listener->hear_bytes(context, slot_of(rail, slot), cq_min(news->byte_len, rail->slot_bytes));
    if (!is_broken(rail))
        rail->post_error = cq_rail_post_receive(rail, slot);
}

bool cq_rail_poll(struct cq_rail *rail, const struct cq_rail_listener *listener, void *context) {
    struct ibv_wc news[16];
    const int count = ibv_poll_cq(rail->completions, CQ_COUNT_OF(news), news);
    if (count < 0 && !is_broken(rail))
        rail->work_error = IBV_WC_GENERAL_ERR;
    for (int i = 0; i < count; i++) {
        if (news[i].status != IBV_WC_SUCCESS) { /* the cause may come after those that were merely flushed */
            if (rail->work_error == IBV_WC_SUCCESS || rail->work_error == IBV_WC_WR_FLUSH_ERR)
                rail->work_error = news[i].status;
        } else if (news[i].wr_id & RECEIVE_MARK) {
            hear(rail, &news[i], listener, context);
        } else {
            retire(rail, news[i].wr_id, listener, context);
        }
    }
    return count > 0;
}

void cq_rail_arm(struct cq_rail *rail) {
    if (!rail->is_armed)
        rail->is_armed = ibv_req_notify_cq(rail->completions, 0) == 0;
}

cliq_status cq_rail_status(const struct cq_rail *rail) {
    const enum ibv_wc_status error = rail->work_error;
    if (error == IBV_WC_SUCCESS)
        return rail->post_error ? cq_adapter_fail(rail->adapter, rail->post_error, "post work") : CLIQ_OK;
    const char *remedy = error == IBV_WC_RETRY_EXC_ERR
                             ? "; if it is alive, see CLIQ_RDMA_PORTS and CLIQ_RDMA_GID, or leave verbs out "
                               "of CLIQ_LINKS"
                         : error == IBV_WC_REM_ACCESS_ERR ? "; it may have freed the window"
                                                          : "";
    return CQ_FAIL(*remedy ? CLIQ_ERR_PEER : CLIQ_ERR_SYSTEM, "%s reports \"%s\" (status %d)%s",
                   rail->adapter->name, cq_verbs.ibv_wc_status_str(error), (int)error, remedy);
}
