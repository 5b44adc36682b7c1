#include "base/parse.h"

#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "base/clock.h"

#define BLANKS " \t\r\n"

struct unit {
    const char *names;
    uint64_t worth;
};

static const char *skip_blanks(const char *text) {
    return text + strspn(text, BLANKS);
}

static size_t trimmed_length(const char *text) {
    size_t length = strlen(text);
    while (length > 0 && strchr(BLANKS, text[length - 1]))
        length--;
    return length;
}

static bool is_digit(char c) {
    return c >= '0' && c <= '9';
}

static bool find_word(const char *word, size_t length, const char *choices, uint64_t *index) {
    for (uint64_t at = 0;; at++) {
        size_t choice_length = strcspn(choices, ",");
        if (choice_length == length && strncasecmp(word, choices, length) == 0) {
            *index = at;
            return true;
        }
        if (!choices[choice_length])
            return false;
        choices += choice_length + 1;
    }
}

/* Not strtod: its decimal point follows the program's locale, and it takes "nan" and "-1". */
static bool parse_amount(const char *text, const struct unit *units, size_t count, uint64_t *amount,
                         bool *exact) {
    const uint64_t most_places = 1000000000;
    uint64_t whole = 0;
    uint64_t fraction = 0;
    uint64_t places = 1;
    bool any_digit = false;

    for (text = skip_blanks(text); is_digit(*text); text++, any_digit = true) {
        if (__builtin_mul_overflow(whole, 10, &whole) || __builtin_add_overflow(whole, *text - '0', &whole))
            return false;
    }
    if (*text == '.') {
        for (text++; is_digit(*text); text++, places *= 10, any_digit = true) {
            if (places == most_places)
                return false;
            fraction = fraction * 10 + (uint64_t)(*text - '0');
        }
    }
    for (size_t i = 0; any_digit && i < count; i++) {
        uint64_t index;
        uint64_t total;
        if (!cq_parse_choice(text, units[i].names, &index))
            continue;
        const uint64_t worth = units[i].worth;
        const uint64_t rest = worth % places * fraction;
        if (__builtin_mul_overflow(whole, worth, &total) ||
            __builtin_add_overflow(total, worth / places * fraction + rest / places, &total))
            return false;
        *amount = total;
        *exact = rest % places == 0;
        return true;
    }
    return false;
}

static bool parse_exact(const char *text, const struct unit *units, size_t count, uint64_t *result) {
    uint64_t amount;
    bool exact;
    if (!parse_amount(text, units, count, &amount, &exact) || !exact)
        return false;
    *result = amount;
    return true;
}

bool cq_parse_number(const char *text, uint64_t *number) {
    const struct unit none = {"", 1};
    return !strchr(text, '.') && parse_exact(text, &none, 1, number);
}

bool cq_parse_bytes(const char *text, uint64_t *bytes) {
    static const struct unit units[] = {{",b,byte,bytes", 1},
                                        {"k,kb,ki,kib", UINT64_C(1) << 10},
                                        {"m,mb,mi,mib", UINT64_C(1) << 20},
                                        {"g,gb,gi,gib", UINT64_C(1) << 30},
                                        {"t,tb,ti,tib", UINT64_C(1) << 40}};
    /* "4.096" is more likely a grouped 4096 than 4 bytes, so it is refused. */
    if (strchr(text, '.') && !strpbrk(text, "kKmMgGtT"))
        return false;
    bool exact;
    return parse_amount(text, units, CQ_COUNT_OF(units), bytes, &exact);
}

bool cq_parse_span(const char *text, uint64_t *nanoseconds) {
    static const struct unit units[] = {{",s,sec,secs,second,seconds", CQ_SECOND},
                                        {"ms,msec", CQ_MILLISECOND},
                                        {"us,usec,\xc2\xb5s,\xce\xbcs", CQ_MICROSECOND},
                                        {"m,min,mins,minute,minutes", 60 * CQ_SECOND},
                                        {"h,hr,hour,hours", 3600 * CQ_SECOND}};
    return parse_exact(text, units, CQ_COUNT_OF(units), nanoseconds);
}

bool cq_parse_switch(const char *text, uint64_t *on) {
    uint64_t index;
    if (!cq_parse_choice(text, "0,1,false,true,no,yes,off,on,n,y", &index))
        return false;
    *on = index % 2;
    return true;
}

bool cq_parse_choice(const char *text, const char *choices, uint64_t *index) {
    text = skip_blanks(text);
    return find_word(text, trimmed_length(text), choices, index);
}

bool cq_parse_choices(const char *text, const char *choices, uint64_t *bits) {
    uint64_t found = 0;
    while (*(text += strspn(text, "," BLANKS))) {
        size_t length = strcspn(text, "," BLANKS);
        uint64_t index;
        if (!find_word(text, length, choices, &index))
            return false;
        found |= UINT64_C(1) << index;
        text += length;
    }
    if (found)
        *bits = found;
    return found != 0;
}

bool cq_is_blank(const char *text) {
    return !text || !*skip_blanks(text);
}

size_t cq_edit_distance(const char *a, size_t a_length, const char *b) {
    enum { LONGEST = 63 };
    const size_t b_length = cq_min(strlen(b), LONGEST);
    size_t row[LONGEST + 1];
    for (size_t j = 0; j <= b_length; j++)
        row[j] = j;
    for (size_t i = 0; i < a_length; i++) {
        size_t diagonal = row[0]++;
        for (size_t j = 0; j < b_length; j++) {
            size_t replace = diagonal + (strncasecmp(a + i, b + j, 1) != 0);
            diagonal = row[j + 1];
            row[j + 1] = cq_min(replace, cq_min(row[j], row[j + 1]) + 1);
        }
    }
    return row[b_length];
}

uint64_t cq_stir_text(uint64_t sum, const char *text) {
    for (size_t i = 0, length = strlen(text); i <= length; i++) {
        sum = (sum ^ (unsigned char)text[i]) * UINT64_C(0x100000001b3);
        sum ^= sum >> 29;
    }
    return sum;
}

static bool is_entry(const char *entry, size_t length, bool is_exact, const char *name, int port) {
    const char *colon = port ? memchr(entry, ':', length) : NULL;
    const size_t of_name = colon ? (size_t)(colon - entry) : length;
    return strncasecmp(name, entry, of_name) == 0 && (!is_exact || strlen(name) == of_name) &&
           (!colon || strtol(colon + 1, NULL, 10) == port);
}

bool cq_is_listed(const char *list, const char *name, int port) {
    static const char separators[] = ", \t\r\n";
    list += strspn(list, separators);
    const bool excludes = *list == '^';
    list += excludes;
    const bool is_exact = *list == '=';
    list += is_exact;
    for (size_t length; (list += strspn(list, separators), length = strcspn(list, separators));
         list += length) {
        if (is_entry(list, length, is_exact, name, port))
            return !excludes;
    }
    return excludes;
}
