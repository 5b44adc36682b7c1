#include "boot/diary.h"

#include <inttypes.h>

struct cq_diary_series cq_diary_read(const struct cq_diary_series *series) {
    const volatile struct cq_diary_series *changing = series;
    return (struct cq_diary_series){changing->count, {changing->latest.count, changing->latest.what}};
}

struct cq_phrase cq_message_phrase(uint64_t message) {
    static const char *const openings[] = {NULL, "send(to ", "recv(from ", "probe(from "};
    const int peer = cq_message_peer(message);
    const int tag = (int32_t)(message >> 32);
    if ((message & 3) == CQ_AWAITS_SIGNAL)
        return peer < 0 ? cq_phrase("wait_notice")
                        : cq_phrase("wait_signal(from rank %d, channel %d)", peer, tag);
    return cq_phrase("%s%s, %s)", openings[message & 3],
                     (peer == CLIQ_ANY_SOURCE ? cq_phrase("any rank") : cq_phrase("rank %d", peer)).text,
                     (tag == CLIQ_ANY_TAG ? cq_phrase("any tag") : cq_phrase("tag %d", tag)).text);
}

struct cq_diary_page cq_diary_copy(const struct cq_diary *diary, int rank) {
    return (struct cq_diary_page){rank,
                                  CQ_FROM_BOARD,
                                  .is_shrinking = CQ_PEEK(diary->shrinks_since) != 0,
                                  .message = CQ_PEEK(diary->message),
                                  cq_diary_read(&diary->collectives),
                                  cq_diary_read(&diary->queued)};
}

static struct cq_phrase whereabouts(const struct cq_diary_page *page) {
    const struct cq_phrase last = page->collectives.count > 1
                                      ? cq_phrase("collective %" PRIu64 ", %s", page->collectives.count - 1,
                                                  cq_signature_phrase(page->collectives.latest).text)
                                      : cq_phrase("set-up");
    if (page->source == CQ_FROM_HEARSAY)
        return cq_phrase("was last heard from in %s", last.text);
    if (page->is_shrinking)
        return cq_phrase("is in comm_shrink");
    if (page->message)
        return cq_phrase("is in %s", cq_message_phrase(page->message).text);
    if (page->queued.count)
        return cq_phrase("last queued stream call %" PRIu64 ", %s, and was last in %s", page->queued.count,
                         cq_signature_phrase(page->queued.latest).text, last.text);
    return cq_phrase("was last in %s", last.text);
}

struct cq_phrase cq_diary_phrase(const struct cq_diary_page *page) {
    if (page->source == CQ_FROM_NOWHERE)
        return cq_phrase("%s", page->is_silent ? "gives no answer" : "");
    return cq_phrase("%s%s", page->is_silent ? "gives no answer, and " : "", whereabouts(page).text);
}
