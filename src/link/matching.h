/* Transfers, waiting messages, and how the two find each other, on any link. */
#pragma once

#include "boot/fault.h"

/* What list entries start with. */
struct cq_node {
    struct cq_node *next;
};

struct cq_list {
    struct cq_node *first, *last;
};

/* Where the body of an offer lies in the sender's memory, if the receiver may read it there. */
struct cq_loan {
    const char *data;
    int64_t processor; /* on which the sender ran */
};

/* A send or a receive. The caller fills the first group of fields, and zeroes the rest. */
struct cq_transfer {
    struct cq_node node;
    char *data;
    size_t bytes; /* to send, or the capacity */
    int peer;
    int tag;
    cliq_envelope *envelope_out;
    /* Makes it a background transfer. Called under the lock, with the explanation of an error. */
    void (*on_done)(struct cq_transfer *transfer, cliq_status status, const char *explanation);

    cliq_status status; /* CLIQ_PENDING until it is done */
    cliq_envelope envelope;
    size_t moved;
    const char *borrowed; /* the sender's buffer, while a receive reads from that */
    uint32_t id;
    uint8_t next_kind; /* of cell that it will write */
    bool is_awaited;
};

/* A message that no receive has taken. */
struct cliq_message {
    struct cq_node node;
    cliq_envelope envelope;
    bool is_offer;
    uint32_t id;
    struct cq_loan loan;
    size_t arrived;
    struct cq_signature call; /* of which it is a piece, if it is not the program's own */
    char data[];
};

struct cq_matching {
    struct cq_list posted, unexpected, claimed;
};

/* A background receive often stays posted until the job ends. Its owner gets this long to cancel it. */
#define CQ_DESERTION_GRACE CQ_SECOND

/* What a waiting message costs the receiver beyond its data. */
#define CQ_MESSAGE_OVERHEAD 128

CQ_INLINE void cq_append(struct cq_list *list, void *entry) {
    struct cq_node *node = entry;
    node->next = NULL;
    *(list->first ? &list->last->next : &list->first) = node;
    list->last = node;
}

/* Takes the entry after `previous`, or the first if that is NULL. */
CQ_INLINE void *cq_take_after(struct cq_list *list, struct cq_node *previous) {
    struct cq_node **link = previous ? &previous->next : &list->first;
    struct cq_node *node = *link;
    if (node && !(*link = node->next))
        list->last = previous;
    return node;
}

CQ_INLINE void *cq_take_first(struct cq_list *list) {
    return cq_take_after(list, NULL);
}

static inline bool cq_take_entry(struct cq_list *list, const void *entry) {
    for (struct cq_node *previous = NULL, *node = list->first; node; previous = node, node = node->next) {
        if (node == entry)
            return cq_take_after(list, previous);
    }
    return false;
}

CQ_INLINE bool cq_matches(int from, int tag, const cliq_envelope *envelope) {
    return (from == envelope->source || from == CLIQ_ANY_SOURCE) &&
           (tag == envelope->tag || tag == CLIQ_ANY_TAG);
}

CQ_INLINE struct cq_transfer *cq_take_posted(struct cq_matching *matching, const cliq_envelope *envelope) {
    for (struct cq_node *previous = NULL, *node = matching->posted.first; node;
         previous = node, node = node->next) {
        const struct cq_transfer *receive = (struct cq_transfer *)node;
        if (cq_matches(receive->peer, receive->tag, envelope))
            return cq_take_after(&matching->posted, previous);
    }
    return NULL;
}

CQ_INLINE cliq_message *cq_find_unexpected(struct cq_matching *matching, int from, int tag, bool take) {
    struct cq_list *list = &matching->unexpected;
    for (struct cq_node *previous = NULL, *node = list->first; node; previous = node, node = node->next) {
        if (cq_matches(from, tag, &((cliq_message *)node)->envelope))
            return take ? cq_take_after(list, previous) : (cliq_message *)node;
    }
    return NULL;
}

/* The first waiting message that matches; moved to the claimed ones if `claim`. */
cliq_message *cq_matching_find(struct cq_matching *matching, int from, int tag, bool claim);
/* Refuses a message that was not set aside here. NULL is accepted. */
cliq_status cq_matching_check_claim(const struct cq_matching *matching, const cliq_message *message);
void cq_matching_drop_messages(struct cq_matching *matching);

/* Why a transfer ended with an error. */
void cq_transfer_explain(const struct cq_group *group, bool is_closed, const struct cq_transfer *transfer,
                         char text[CQ_MESSAGE_MAX]);
/* Returns the status of a transfer that has ended, and makes its explanation the thread's error. */
cliq_status cq_transfer_outcome(const struct cq_group *group, bool is_closed,
                                const struct cq_transfer *transfer);
/* Calls the `on_done` of one that has ended. */
void cq_transfer_report(const struct cq_group *group, bool is_closed, struct cq_transfer *transfer);
