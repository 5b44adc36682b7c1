/* At a deadline on several hosts: asking the ranks' ports who is behind, since the rank that this one waits
 * for may itself be waiting. A port gives the diaries of its whole host, so a stopped rank's neighbours speak
 * for it. Of a stopped rank that has none, its peers tell what they last heard. */
#pragma once

#include "link/bulletins.h"

/* What a port answers. Unused pages have rank -1. */
struct cq_testimony {
    struct cq_diary_page page[CQ_MAX_RANKS];
};

/* `ports` are bulletins that have not been opened. Takes half a second at most, and leaves `late` alone if it
 * learns nothing. */
void cq_inquest_hold(struct cq_bulletins ports, struct cq_laggards *late);
