/* Values as people type them: any case, with spaces or a carriage return around them. */
#pragma once

#include "base/common.h"

/* Each returns false, and leaves the result alone, unless all of `text` is one value. */

bool cq_parse_number(const char *text, uint64_t *number);
/* "4096", "64M", "64 MiB", "1.5g". Every unit is a power of 1024. */
bool cq_parse_bytes(const char *text, uint64_t *bytes);
/* "30", "30s", "0.5 s", "250ms", "50us", "10min", "2h". A bare number is seconds. */
bool cq_parse_span(const char *text, uint64_t *nanoseconds);
/* 1, true, yes, on; 0, false, no, off. */
bool cq_parse_switch(const char *text, uint64_t *on);
/* The position of `text` among the comma-separated `choices`. */
bool cq_parse_choice(const char *text, const char *choices, uint64_t *index);
/* A list of choices, separated by commas or spaces, as one bit for each. */
bool cq_parse_choices(const char *text, const char *choices, uint64_t *bits);

/* Whether a list such as "eth,ib0" has the start of `name`. After "=" it has whole names, and after "^" those
 * to leave out. Unless `port` is 0, an entry may end in one, as in "mlx5_0:1". */
bool cq_is_listed(const char *list, const char *name, int port);

bool cq_is_blank(const char *text);
/* How many characters must change to turn one into the other, ignoring case. */
size_t cq_edit_distance(const char *a, size_t a_length, const char *b);

/* A hash of texts: FNV-1a, with the high bits folded down so that differently seeded sums are unrelated. */
#define CQ_STIR_SEED UINT64_C(0xcbf29ce484222325)
uint64_t cq_stir_text(uint64_t sum, const char *text);
