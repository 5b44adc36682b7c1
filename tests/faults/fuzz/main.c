#include <sys/socket.h>

#include "base/parse.h"
#include "base/settings.h"
#include "boot/id.h"
#include "fuzz.h"

void take(struct input *input, void *to, size_t bytes) {
    const size_t there = cq_min(bytes, input->left);
    memset(to, 0, bytes);
    memcpy(to, input->bytes, there);
    input->bytes += there;
    input->left -= there;
}

void make_pair(int type, const void *bytes, size_t count, int pair[2]) {
    MUST(socketpair(AF_UNIX, type | SOCK_NONBLOCK, 0, pair) == 0);
    MUST(count == 0 || send(pair[1], bytes, count, 0) == (ssize_t)count);
    shutdown(pair[1], SHUT_WR);
}

void close_pair(int pair[2]) {
    cq_close(&pair[0]);
    cq_close(&pair[1]);
}

/* A value is refused by name, or is within its bounds. */
void fuzz_settings(struct input input) {
    static char variable[128];
    uint8_t choice;
    struct cq_settings settings;
    take(&input, &choice, 1);
    const struct cq_setting_rule *rule = &cq_setting_rules[choice % CQ_SETTING_COUNT];
    take(&input, stpcpy(stpcpy(variable, rule->name), "="), 64);
    putenv(variable); /* setenv would keep every value */
    const cliq_status status = cq_settings_read(&settings);
    const uint64_t value = settings.value[choice % CQ_SETTING_COUNT];
    MUST(status == CLIQ_OK || (status == CLIQ_ERR_ARGUMENT && strstr(cq_error(), rule->name)));
    MUST(value == CQ_UNSET || (value >= rule->least && (!rule->most || value <= rule->most)));
    cq_is_listed(strchr(variable, '=') + 1, "mlx5_0", choice / 128); /* as for interfaces and RDMA ports */
    unsetenv(rule->name);
}

/* What is accepted survives the way back. */
void fuzz_ids(struct input input) {
    struct cq_id id;
    struct cq_venue venue;
    cliq_id packed;
    char text[2 * sizeof(struct cq_id_text)] = "";
    take(&(struct input){input.bytes, input.left}, text, sizeof text - 1);
    MUST(!cq_id_from_text(text, &id) || strcmp(cq_id_to_text(&id).text, text) == 0);
    MUST(!cq_invitation_from_text(text, &id, &venue) ||
         strcmp(cq_invitation_to_text(&id, &venue).text, text) == 0);
    take(&(struct input){input.bytes, input.left}, &packed, sizeof packed);
    MUST(cq_id_unpack(&packed, &id, &venue) != CLIQ_OK || venue.addresses <= CQ_VENUE_ADDRESSES);

    take(&input, &id, sizeof id);
    take(&input, &venue, sizeof venue);
    const bool is_valid = venue.addresses <= CQ_VENUE_ADDRESSES;
    cq_id_pack(&id, &venue, &packed);
    MUST((cq_id_unpack(&packed, &id, &venue) == CLIQ_OK) == is_valid);
    MUST(cq_invitation_from_text(cq_invitation_to_text(&id, &venue).text, &id, &venue) == is_valid);
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t count);

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t count) {
    static target *const targets[] = {fuzz_settings, fuzz_ids,       fuzz_desk, fuzz_star,    fuzz_pmi,
                                      fuzz_port,     fuzz_bulletins, fuzz_wire, fuzz_mailbox, fuzz_notices,
                                      fuzz_visit,    fuzz_inquest,   fuzz_srun, fuzz_segments};
    if (count > 0)
        targets[bytes[0] % CQ_COUNT_OF(targets)]((struct input){bytes + 1, count - 1});
    return 0;
}
