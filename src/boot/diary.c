#include "boot/diary.h"

#include <inttypes.h>

struct cq_diary_series cq_diary_read(const struct cq_diary_series *series) {
    const volatile struct cq_diary_series *changing = series;
    return (struct cq_diary_series){changing->count, {changing->latest.count, changing->latest.what}};
}

struct cq_phrase cq_message_phrase(uint64_t message) {
    static const char *const openings[] = {"?(", "send(to ", "recv(from ", "probe(from "};
    const int peer = cq_message_peer(message);
    const int tag = (int32_t)(message >> 32);
    return cq_phrase("%s%s, %s)", openings[message & 3],
                     (peer == CLIQ_ANY_SOURCE ? cq_phrase("any rank") : cq_phrase("rank %d", peer)).text,
                     (tag == CLIQ_ANY_TAG ? cq_phrase("any tag") : cq_phrase("tag %d", tag)).text);
}

struct cq_phrase cq_diary_phrase(const struct cq_diary *diary) {
    const uint64_t message = CQ_PEEK(diary->message);
    const uint64_t number = cq_collective_number(diary);
    const struct cq_diary_series queued = cq_diary_read(&diary->queued);
    if (CQ_PEEK(diary->shrinks_since))
        return cq_phrase("is in comm_shrink");
    if (message)
        return cq_phrase("is in %s", cq_message_phrase(message).text);
    const struct cq_phrase last =
        number ? cq_phrase("collective %" PRIu64 ", %s", number,
                           cq_signature_phrase(cq_diary_read(&diary->collectives).latest).text)
               : cq_phrase("set-up");
    if (queued.count)
        return cq_phrase("last queued stream call %" PRIu64 ", %s, and was last in %s", queued.count,
                         cq_signature_phrase(queued.latest).text, last.text);
    return cq_phrase("was last in %s", last.text);
}
