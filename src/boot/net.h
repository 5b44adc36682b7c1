/* TCP sockets, and finding addresses for them. No socket blocks. */
#pragma once

#include "base/error.h"
#include "boot/socket.h"

/* IPv4 is held in its IPv6 form, ::ffff:a.b.c.d. */
struct cq_ip {
    unsigned char bytes[16];
};

struct cq_endpoint {
    struct cq_ip ip;
    uint16_t port;
};

extern const struct cq_ip cq_any_ip, cq_loopback_ip;

bool cq_ip_is_loopback(struct cq_ip ip);
struct cq_phrase cq_endpoint_phrase(struct cq_endpoint endpoint);

/* Equal for processes that can reach each other's Unix sockets, unlike the host's name. */
uint64_t cq_host_key(void);
/* Up to `most` addresses that other hosts may reach, IPv4 first; under CLIQ_INTERFACE, only those that it
 * names. */
cliq_status cq_own_addresses(struct cq_ip *ips, size_t most, size_t *count);
cliq_status cq_resolve(const char *host, struct cq_ip *ips, size_t most, size_t *count);

/* Port 0 is replaced by the one that the system chose. CLIQ_PENDING if the port is taken. */
cliq_status cq_net_listen(struct cq_endpoint *endpoint, int *listener);
/* CLIQ_PENDING if nobody is calling. */
cliq_status cq_net_accept(int listener, int *connection);
/* Starts to connect. Returns 0 or an errno value, as cq_net_outcome does once the socket is writable. */
int cq_net_dial(struct cq_endpoint endpoint, int *connection);
int cq_net_outcome(int connection);
/* For an address of this host, which answers at once. */
bool cq_net_is_refused(struct cq_endpoint endpoint);
/* Whether the other host has been silent for 8 s, though it has been asked again and again. */
bool cq_net_is_cut_off(int connection);
/* This end's address. */
cliq_status cq_net_own_ip(int connection, struct cq_ip *ip);

/* After a send or a receive has failed: whether that says nothing of the peer. */
bool cq_net_may_retry(void);
/* These move all the bytes, or return false at a hang-up or the deadline. */
bool cq_net_write(int connection, const void *data, size_t bytes, uint64_t deadline);
bool cq_net_read(int connection, void *data, size_t bytes, uint64_t deadline);
