#include "boot/id.h"

#include <string.h>

#include "base/error.h"
#include "base/machine.h"

struct invitation {
    struct cq_id id;
    struct cq_venue venue;
};

struct packed_id {
    char magic[4];
    uint32_t form;
    struct invitation invitation;
    uint32_t unused;
    uint64_t checksum; /* a damaged id would otherwise wait for ranks that never come */
};
_Static_assert(sizeof(struct packed_id) <= sizeof(cliq_id), "an id must fit its public form");

enum { ID_FORM = 1 };
static const char magic[4] = {'c', 'l', 'i', 'q'};
static const char digits[] = "0123456789abcdef";

static uint64_t checksum_of(const struct invitation *invitation) {
    uint64_t sum = 0;
    for (size_t i = 0; i < sizeof *invitation; i++)
        sum = sum * 257 + ((const unsigned char *)invitation)[i] + 1;
    return sum;
}

cliq_status cq_id_random(struct cq_id *id) {
    return cq_random_bytes(id, sizeof *id);
}

void cq_id_pack(const struct cq_id *id, const struct cq_venue *venue, cliq_id *packed) {
    struct packed_id form = {.form = ID_FORM, .invitation = {*id, *venue}};
    form.checksum = checksum_of(&form.invitation);
    memcpy(form.magic, magic, sizeof magic);
    memset(packed, 0, sizeof *packed);
    memcpy(packed, &form, sizeof form);
}

cliq_status cq_id_unpack(const cliq_id *packed, struct cq_id *id, struct cq_venue *venue) {
    struct packed_id form;
    memcpy(&form, packed, sizeof form);
    if (memcmp(form.magic, magic, sizeof magic) != 0 || form.form != ID_FORM)
        return CQ_FAIL(CLIQ_ERR_ARGUMENT, "id does not come from cliq_id_create");
    if (form.checksum != checksum_of(&form.invitation) ||
        form.invitation.venue.addresses > CQ_VENUE_ADDRESSES)
        return CQ_FAIL(CLIQ_ERR_ARGUMENT, "id is damaged; copy all of its %zu bytes", sizeof *packed);
    *id = form.invitation.id;
    *venue = form.invitation.venue;
    return CLIQ_OK;
}

static struct cq_id_text to_text(const void *data, size_t bytes) {
    struct cq_id_text result = {""};
    for (size_t i = 0; i < bytes; i++) {
        const unsigned char byte = ((const unsigned char *)data)[i];
        result.text[2 * i] = digits[byte >> 4];
        result.text[2 * i + 1] = digits[byte & 15];
    }
    return result;
}

static bool from_text(const char *text, void *data, size_t bytes) {
    if (strlen(text) != 2 * bytes || strspn(text, digits) != 2 * bytes)
        return false;
    for (size_t i = 0; i < bytes; i++) {
        const ptrdiff_t high = strchr(digits, text[2 * i]) - digits;
        const ptrdiff_t low = strchr(digits, text[2 * i + 1]) - digits;
        ((unsigned char *)data)[i] = (unsigned char)(high << 4 | low);
    }
    return true;
}

struct cq_id_text cq_id_to_text(const struct cq_id *id) {
    return to_text(id, sizeof *id);
}

bool cq_id_from_text(const char *text, struct cq_id *id) {
    return from_text(text, id, sizeof *id);
}

struct cq_id_text cq_invitation_to_text(const struct cq_id *id, const struct cq_venue *venue) {
    return to_text(&(struct invitation){*id, *venue}, sizeof(struct invitation));
}

bool cq_invitation_from_text(const char *text, struct cq_id *id, struct cq_venue *venue) {
    struct invitation invitation;
    if (!from_text(text, &invitation, sizeof invitation) || invitation.venue.addresses > CQ_VENUE_ADDRESSES)
        return false;
    *id = invitation.id;
    *venue = invitation.venue;
    return true;
}

bool cq_tokens_equal(const struct cq_token *a, const struct cq_token *b) {
    volatile unsigned char difference = 0;
    for (size_t i = 0; i < sizeof a->bytes; i++)
        difference |= a->bytes[i] ^ b->bytes[i];
    return difference == 0;
}
