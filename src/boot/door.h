/* A TCP port that lets in only those who know the job's token. Callers are heard side by side, so a silent or
 * a slow one delays nobody; when there are too many, the oldest is dropped, and a real rank calls again. */
#pragma once

#include "boot/id.h"

enum { CQ_MOST_CALLERS = 128, CQ_MOST_HELLO_BYTES = 640 };

/* What every hello starts with. */
struct cq_password {
    struct cq_token token;
    uint32_t version;
};

struct cq_door {
    int listener;
    struct cq_id id;
    bool greets; /* with the id's name, for callers that are not sure of the address */
    size_t hello_bytes;
    /* Takes over the connection. */
    void (*admit)(void *context, int connection, const void *hello);
    void *context;
    /* If not 0, a caller of another version is admitted too, with this much of its hello. */
    size_t lasting_bytes;

    size_t callers;
    struct cq_caller {
        int connection;
        size_t heard;
        unsigned char hello[CQ_MOST_HELLO_BYTES];
    } caller[CQ_MOST_CALLERS];
};

/* Waits at most `span` for callers, or for `bell` to be readable, and admits those who have said all.
 * Returns whether any caller stirred. */
bool cq_door_attend(struct cq_door *door, int bell, uint64_t span);
void cq_door_close(struct cq_door *door);
