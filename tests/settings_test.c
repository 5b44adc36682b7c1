/* Settings, as people type them. */
#include <stdlib.h>

#include "base/clock.h"
#include "base/parse.h"
#include "base/settings.h"
#include "support/harness.h"

static cliq_status read_one(enum cq_setting setting, const char *text, uint64_t *value) {
    struct cq_settings settings;
    setenv(cq_setting_rules[setting].name, text, 1);
    const cliq_status status = cq_settings_read(&settings);
    unsetenv(cq_setting_rules[setting].name);
    *value = settings.value[setting];
    return status;
}

TEST(good_values) {
    static const struct {
        enum cq_setting setting;
        const char *text;
        uint64_t value;
    } cases[] = {
        {CQ_SET_TIMEOUT, "30", 30 * CQ_SECOND},
        {CQ_SET_TIMEOUT, " 30 S\r", 30 * CQ_SECOND},
        {CQ_SET_TIMEOUT, "0.25", 250 * CQ_MILLISECOND},
        {CQ_SET_TIMEOUT, ".5min", 30 * CQ_SECOND},
        {CQ_SET_TIMEOUT, "2h", 7200 * CQ_SECOND},
        {CQ_SET_TIMEOUT, "0", 0},
        {CQ_SET_TIMEOUT, "", 600 * CQ_SECOND},
        {CQ_SET_TIMEOUT, " \r", 600 * CQ_SECOND},
        {CQ_SET_SPIN, "50us", 50 * CQ_MICROSECOND},
        {CQ_SET_CHUNK, "65536", 64 * KIB},
        {CQ_SET_CHUNK, "64k", 64 * KIB},
        {CQ_SET_CHUNK, "64 KiB\r", 64 * KIB},
        {CQ_SET_CHUNK, "1.5MB", 1536 * KIB},
        {CQ_SET_CHUNK, "", CQ_UNSET},
        {CQ_SET_VERBOSE, "TRUE", 1},
        {CQ_SET_VERBOSE, " on\r", 1},
        {CQ_SET_VERBOSE, "No", 0},
        {CQ_SET_SIMD, "AVX2 ", CQ_SIMD_AVX2},
        {CQ_SET_LINKS, "verbs, SHM\r", CQ_LINK_SHM | CQ_LINK_VERBS},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        uint64_t value;
        OK(read_one(cases[i].setting, cases[i].text, &value));
        CHECK_THAT(value == cases[i].value, "\"%s\" gave %llu", cases[i].text, (unsigned long long)value);
    }
    uint64_t bytes;
    CHECK(cq_parse_bytes("64M", &bytes) && bytes == 64 * MIB && cq_parse_bytes("64MiB", &bytes) &&
          bytes == 64 * MIB);
}

TEST(bad_values_are_named) {
    static const struct {
        enum cq_setting setting;
        const char *text;
    } cases[] = {
        {CQ_SET_TIMEOUT, "-1"},   {CQ_SET_TIMEOUT, "nan"},      {CQ_SET_TIMEOUT, "1,5"},
        {CQ_SET_TIMEOUT, "30 x"}, {CQ_SET_TIMEOUT, "s"},        {CQ_SET_TIMEOUT, "99999999999999999999"},
        {CQ_SET_TIMEOUT, "1 2"},  {CQ_SET_TIMEOUT, "0.0001us"}, {CQ_SET_CHUNK, "1"},
        {CQ_SET_CHUNK, "1T"},     {CQ_SET_CHUNK, "65.536"},     {CQ_SET_CHUNK, "17179869184G"},
        {CQ_SET_VERBOSE, "2"},    {CQ_SET_SIMD, "avx"},         {CQ_SET_LINKS, "shm,pigeon"},
        {CQ_SET_LINKS, ","},      {CQ_SET_RANK, "1.0"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        uint64_t value;
        EXPECT(read_one(cases[i].setting, cases[i].text, &value), CLIQ_ERR_ARGUMENT,
               cq_setting_rules[cases[i].setting].name, cases[i].text, "must be");
    }
}
