/* What a cliq_id holds: where its ranks meet, and the secret by which they know each other. */
#pragma once

#include "boot/socket.h"

/* Changes with the layout of anything that ranks share. */
#define CQ_PROTOCOL_VERSION 1U

struct cq_token {
    unsigned char bytes[16];
};

struct cq_id {
    unsigned char name[16];
    struct cq_token token;
};

struct cq_id_text {
    char text[2 * sizeof(struct cq_id) + 1];
};

cliq_status cq_id_random(struct cq_id *id);
void cq_id_pack(const struct cq_id *id, cliq_id *packed);
cliq_status cq_id_unpack(const cliq_id *packed, struct cq_id *id);

struct cq_id_text cq_id_to_text(const struct cq_id *id);
bool cq_id_from_text(const char *text, struct cq_id *id);

/* Takes the same time wherever they differ. */
bool cq_tokens_equal(const struct cq_token *a, const struct cq_token *b);
