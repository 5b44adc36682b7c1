/* What a cliq_id holds: where its ranks meet, and the secret by which they know each other. */
#pragma once

#include "boot/net.h"

/* Ranks of different versions must get far enough to refuse each other. So these never change: an id and its
 * text, the names of the hub's socket and of the desk, and the starts of the star's report and of the desk's
 * hello and reply. */
uint32_t cq_protocol_version(void);
#define CQ_PROTOCOL_VERSION cq_protocol_version()

struct cq_token {
    unsigned char bytes[16];
};

struct cq_id {
    unsigned char name[16];
    struct cq_token token;
};

enum { CQ_VENUE_ADDRESSES = 4 };

/* Where ranks on several hosts find the desk: at one of the addresses, on one of the ports. */
struct cq_venue {
    struct cq_ip ip[CQ_VENUE_ADDRESSES];
    uint16_t first_port;
    uint8_t addresses; /* 0 for a job on one host */
    uint8_t ports;
};

struct cq_id_text {
    char text[2 * (sizeof(struct cq_id) + sizeof(struct cq_venue)) + 1];
};

cliq_status cq_id_random(struct cq_id *id);
void cq_id_pack(const struct cq_id *id, const struct cq_venue *venue, cliq_id *packed);
cliq_status cq_id_unpack(const cliq_id *packed, struct cq_id *id, struct cq_venue *venue);

struct cq_id_text cq_id_to_text(const struct cq_id *id);
bool cq_id_from_text(const char *text, struct cq_id *id);
/* The same, with the venue after it. */
struct cq_id_text cq_invitation_to_text(const struct cq_id *id, const struct cq_venue *venue);
bool cq_invitation_from_text(const char *text, struct cq_id *id, struct cq_venue *venue);

/* Takes the same time wherever they differ. */
bool cq_tokens_equal(const struct cq_token *a, const struct cq_token *b);
