#include "run/relay.h"

#include <errno.h>
#include <poll.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "boot/socket.h"

static void emit(struct relay *relay, const char *text, size_t length) {
    char line[sizeof relay->pending + 16];
    size_t total = (size_t)snprintf(line, sizeof line, "[%d] ", relay->rank);
    memcpy(line + total, text, length);
    total += length;
    line[total++] = '\n';
    for (size_t done = 0; done < total;) {
        const ssize_t written = write(relay->to, line + done, total - done);
        if (written >= 0) {
            done += (size_t)written;
        } else if (errno == EAGAIN) {
            poll(&(struct pollfd){relay->to, POLLOUT, 0}, 1, -1);
        } else if (errno != EINTR) {
            cq_close(&relay->from); /* the rank finds out as it would without the relay */
            return;
        }
    }
}

bool relay_pump(struct relay *relay) {
    if (relay->from == CQ_NO_FD)
        return false;
    const ssize_t got =
        read(relay->from, relay->pending + relay->length, sizeof relay->pending - relay->length);
    if (got == 0)
        cq_close(&relay->from);
    if (got <= 0)
        return false;

    const char *line = relay->pending;
    const char *end = line + relay->length + got;
    for (const char *newline; (newline = memchr(line, '\n', (size_t)(end - line))); line = newline + 1)
        emit(relay, line, (size_t)(newline - line));
    relay->length = (size_t)(end - line);
    memmove(relay->pending, line, relay->length);
    if (relay->length == sizeof relay->pending) {
        emit(relay, relay->pending, relay->length);
        relay->length = 0;
    }
    return true;
}

void relay_finish(struct relay *relay) {
    while (relay_pump(relay)) {
    }
    if (relay->length)
        emit(relay, relay->pending, relay->length);
    relay->length = 0;
    cq_close(&relay->from);
}
