#include "boot/launchers/kind.h"

#include <limits.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/parse.h"
#include "boot/desk.h"

bool cq_came_through_slurm(const struct cq_origin *origin) {
    return strncmp(origin->title, "slurmstepd", strlen("slurmstepd")) == 0;
}

int cq_variable_number(const char *variable) {
    const char *text = getenv(variable);
    uint64_t number;
    return text && cq_parse_number(text, &number) && number <= INT_MAX ? (int)number : -1;
}

cliq_status cq_seat_from_variables(struct cq_seat *seat, const char *launcher, const char *rank,
                                   const char *size) {
    seat->rank = cq_variable_number(rank);
    seat->size = cq_variable_number(size);
    if (seat->rank < 0 || seat->rank >= seat->size)
        return CQ_FAIL(CLIQ_ERR_ARGUMENT, "%s and %s do not describe a job; leave them to %s", rank, size,
                       launcher);
    return CLIQ_OK;
}

static void derive(const char *salt, const char *const *variables, void *result, size_t bytes) {
    for (size_t at = 0; at < bytes; at += sizeof(uint64_t)) {
        uint64_t word = cq_stir_text(CQ_STIR_SEED, cq_phrase("%zu %s", at, salt).text);
        for (const char *const *variable = variables; *variable; variable++) {
            const char *value = getenv(*variable);
            word = cq_stir_text(cq_stir_text(word, *variable), value ? value : "");
        }
        memcpy((char *)result + at, &word, sizeof word);
    }
}

void cq_id_from_variables(const char *const *variables, struct cq_id *id) {
    derive(cq_phrase("%u", geteuid()).text, variables, id, sizeof *id);
}

static cliq_status open_desk(struct cq_seat *seat) {
    struct cq_venue venue = seat->venue;
    return cq_desk_open(&seat->id, true, &venue);
}

cliq_status cq_seat_at_host(const char *launcher, const char *const *variables, const char *first_host,
                            bool keeps_desk, struct cq_seat *seat) {
    /* Below the ports that the system hands out, and above those of common services. */
    enum { LOWEST_PORT = 20000, PORT_RANGE = 9000, PORTS = 8 };
    static struct cq_kept_seat desk;
    size_t addresses;
    if (!cq_setting_text(CQ_SET_TOKEN))
        return CQ_FAIL(
            CLIQ_ERR_ARGUMENT,
            "%s spread the job over several hosts, and cannot give them a secret; set CLIQ_TOKEN to the "
            "same random text for all ranks",
            launcher);
    derive("name", variables, seat->id.name, sizeof seat->id.name);
    derive("token", (const char *[]){"CLIQ_TOKEN", NULL}, &seat->id.token, sizeof seat->id.token);
    CQ_TRY(cq_resolve(first_host, seat->venue.ip, CQ_VENUE_ADDRESSES, &addresses));
    seat->venue.addresses = (uint8_t)addresses;
    seat->venue.first_port =
        (uint16_t)(LOWEST_PORT + (seat->id.name[0] << 8 | seat->id.name[1]) % PORT_RANGE);
    seat->venue.ports = PORTS;
    return keeps_desk ? cq_seat_once(&desk, open_desk, seat) : CLIQ_OK;
}

cliq_status cq_seat_invite(bool spans_hosts, struct cq_seat *seat, struct cq_id_text *invitation) {
    CQ_TRY(cq_id_random(&seat->id));
    if (spans_hosts)
        CQ_TRY(cq_desk_open(&seat->id, true, &seat->venue));
    *invitation = cq_invitation_to_text(&seat->id, &seat->venue);
    return CLIQ_OK;
}

cliq_status cq_seat_once(struct cq_kept_seat *kept, cliq_status (*exchange)(struct cq_seat *),
                         struct cq_seat *seat) {
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    pthread_mutex_lock(&lock);
    if (!kept->is_known) {
        kept->seat = *seat;
        kept->status = exchange(&kept->seat);
        snprintf(kept->message, sizeof kept->message, "%s", cq_error());
        kept->is_known = true;
    }
    pthread_mutex_unlock(&lock);
    if (kept->status != CLIQ_OK)
        return CQ_FAIL(kept->status, "%s", kept->message);
    seat->id = kept->seat.id;
    seat->venue = kept->seat.venue;
    seat->rank = kept->seat.rank;
    seat->size = kept->seat.size;
    return CLIQ_OK;
}
