#include "link/inquest.h"

#include <stdlib.h>

#define LONGEST_INQUEST (500 * CQ_MILLISECOND)

struct inquest {
    struct cq_bulletins ports;
    const struct cq_laggards *late;
    uint64_t own_count;
    struct cq_diary_page *page; /* by rank */
    bool *is_gone;
};

static void note_page(struct inquest *inquest, struct cq_diary_page page) {
    if (page.rank < 0 || page.rank >= inquest->ports.size)
        return;
    struct cq_diary_page *known = &inquest->page[page.rank];
    if (page.source == CQ_FROM_BOARD || (page.source == CQ_FROM_HEARSAY && known->source != CQ_FROM_BOARD &&
                                         page.collectives.count > known->collectives.count)) {
        page.is_silent = known->is_silent;
        *known = page;
    }
}

static void hear(void *context, int rank, enum cq_standing standing, const void *answer) {
    struct inquest *inquest = context;
    const struct cq_testimony *testimony = answer;
    inquest->is_gone[rank] = standing == CQ_IS_GONE;
    inquest->page[rank].is_silent = standing == CQ_IS_CUT_OFF;
    for (size_t i = 0; testimony && i < CQ_COUNT_OF(testimony->page); i++)
        note_page(inquest, testimony->page[i]);
}

static bool is_behind(const struct inquest *inquest, int rank) {
    const struct cq_diary_page *page = &inquest->page[rank];
    return page->source == CQ_FROM_BOARD && !inquest->is_gone[rank] &&
           page->collectives.count < inquest->own_count;
}

/* CLIQ_OK once no answer that is still out could add anything. */
static cliq_status gather(void *context) {
    struct inquest *inquest = context;
    const struct cq_bulletins *ports = &inquest->ports;
    CQ_TRY(cq_bulletins_read(&inquest->ports, hear, inquest));
    if (cq_fault(ports->group) ||
        (!inquest->late->of_collective && inquest->page[inquest->late->page[0].rank].source == CQ_FROM_BOARD))
        return CLIQ_OK;
    for (int i = 0; i < ports->inquiries; i++) {
        if (!is_behind(inquest, ports->inquiry[i].rank))
            return CLIQ_PENDING;
    }
    return ports->unasked ? CLIQ_PENDING : CLIQ_OK;
}

/* The silent come first, since the others may only be waiting for them. */
static void conclude(const struct inquest *inquest, struct cq_laggards *late) {
    int count = 0;
    for (int silent = 1; late->of_collective && silent >= 0; silent--) {
        for (int rank = 0; rank < inquest->ports.size && count < CQ_MAX_RANKS; rank++) {
            if (inquest->page[rank].is_silent == silent && (silent || is_behind(inquest, rank)))
                late->page[count++] = inquest->page[rank];
        }
    }
    for (int i = 0; count == 0 && i < late->count; i++) {
        if (late->page[i].source == CQ_FROM_NOWHERE)
            late->page[i] = inquest->page[late->page[i].rank];
    }
    late->count = count ? count : late->count;
}

void cq_inquest_hold(struct cq_bulletins ports, struct cq_laggards *late) {
    const size_t size = (size_t)ports.size;
    const uint64_t span = cq_min(LONGEST_INQUEST, ports.group->seat.timeout);
    struct inquest inquest = {ports, late, cq_diary_read(&ports.group->diary->collectives).count,
                              calloc(size, sizeof *inquest.page), calloc(size, sizeof *inquest.is_gone)};
    inquest.ports.bytes = sizeof(struct cq_testimony);
    inquest.ports.are_diaries = true;
    if (cq_bulletins_open(&inquest.ports) == CLIQ_OK && inquest.page && inquest.is_gone) {
        for (int rank = 0; rank < ports.size; rank++)
            inquest.page[rank].rank = rank;
        inquest.ports.next_rank = late->page[0].rank;
        cq_bulletins_wait(&inquest.ports, span, gather, &inquest);
        for (int i = 0; i < inquest.ports.inquiries; i++) {
            const struct cq_inquiry *open = &inquest.ports.inquiry[i];
            inquest.page[open->rank].is_silent = cq_now() - open->begun_at > span / 2;
        }
        conclude(&inquest, late);
    }
    cq_bulletins_close(&inquest.ports);
    free(inquest.page);
    free(inquest.is_gone);
}
