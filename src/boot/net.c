#include "boot/net.h"

#include <arpa/inet.h>
#include <errno.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/parse.h"
#include "base/settings.h"

enum { V4_AT = 12 };

const struct cq_ip cq_any_ip = {{0}};
const struct cq_ip cq_loopback_ip = {{[10] = 0xff, 0xff, 127, 0, 0, 1}};

union socket_address {
    struct sockaddr any;
    struct sockaddr_in v4;
    struct sockaddr_in6 v6;
};

static bool is_v4(struct cq_ip ip) {
    return memcmp(ip.bytes, cq_loopback_ip.bytes, V4_AT) == 0;
}

bool cq_ip_is_loopback(struct cq_ip ip) {
    return is_v4(ip) ? ip.bytes[V4_AT] == 127 : memcmp(ip.bytes, &in6addr_loopback, sizeof ip) == 0;
}

static struct cq_endpoint endpoint_of(const struct sockaddr *address) {
    struct cq_endpoint endpoint = {cq_loopback_ip};
    union socket_address copy = {0};
    memcpy(&copy, address, address->sa_family == AF_INET ? sizeof copy.v4 : sizeof copy.v6);
    if (address->sa_family == AF_INET)
        memcpy(endpoint.ip.bytes + V4_AT, &copy.v4.sin_addr, sizeof copy.v4.sin_addr);
    else
        memcpy(endpoint.ip.bytes, &copy.v6.sin6_addr, sizeof endpoint.ip);
    endpoint.port = ntohs(address->sa_family == AF_INET ? copy.v4.sin_port : copy.v6.sin6_port);
    return endpoint;
}

static socklen_t address_of(struct cq_endpoint endpoint, union socket_address *address) {
    memset(address, 0, sizeof *address);
    if (is_v4(endpoint.ip)) {
        address->v4 = (struct sockaddr_in){AF_INET, htons(endpoint.port)};
        memcpy(&address->v4.sin_addr, endpoint.ip.bytes + V4_AT, sizeof address->v4.sin_addr);
        return sizeof address->v4;
    }
    address->v6 = (struct sockaddr_in6){AF_INET6, htons(endpoint.port)};
    memcpy(&address->v6.sin6_addr, endpoint.ip.bytes, sizeof endpoint.ip);
    return sizeof address->v6;
}

struct cq_phrase cq_endpoint_phrase(struct cq_endpoint endpoint) {
    char text[INET6_ADDRSTRLEN] = "";
    const bool v4 = is_v4(endpoint.ip);
    inet_ntop(v4 ? AF_INET : AF_INET6, endpoint.ip.bytes + (v4 ? V4_AT : 0), text, sizeof text);
    return cq_phrase("%s port %u", text, endpoint.port);
}

/* ---- Addresses ---- */

uint64_t cq_host_key(void) {
    char boot[64] = "";
    struct stat network = {0};
    FILE *file = fopen("/proc/sys/kernel/random/boot_id", "re");
    if (!file || !fgets(boot, sizeof boot, file))
        gethostname(boot, sizeof boot - 1);
    if (file)
        fclose(file);
    stat("/proc/thread-self/ns/net", &network);
    return cq_stir_text(CQ_STIR_SEED,
                        cq_phrase("%s %ju %u", boot, (uintmax_t)network.st_ino, geteuid()).text);
}

static bool is_usable(const struct ifaddrs *interface, int family, const char *names) {
    if (!interface->ifa_addr || interface->ifa_addr->sa_family != family || !(interface->ifa_flags & IFF_UP))
        return false;
    const struct cq_ip ip = endpoint_of(interface->ifa_addr).ip;
    const bool is_link_local = ip.bytes[0] == 0xfe && (ip.bytes[1] & 0xc0) == 0x80;
    const bool may_be_loopback = names && !strchr(names, '^');
    return !is_link_local && (may_be_loopback || !cq_ip_is_loopback(ip)) &&
           (!names || cq_is_listed(names, interface->ifa_name, 0));
}

cliq_status cq_own_addresses(struct cq_ip *ips, size_t most, size_t *count) {
    const char *names = cq_setting_text(CQ_SET_INTERFACE);
    struct ifaddrs *interfaces;
    if (getifaddrs(&interfaces) != 0)
        return cq_fail_system(errno, "list the network interfaces");
    *count = 0;
    /* An interface without a carrier, such as an idle bridge for containers, comes last. */
    for (int pass = 0; pass < 4; pass++) {
        for (const struct ifaddrs *at = interfaces; at && *count < most; at = at->ifa_next) {
            if (is_usable(at, pass % 2 ? AF_INET6 : AF_INET, names) &&
                (at->ifa_flags & IFF_RUNNING ? 0 : 1) == pass / 2)
                ips[(*count)++] = endpoint_of(at->ifa_addr).ip;
        }
    }
    freeifaddrs(interfaces);
    if (*count == 0 && names)
        return CQ_FAIL(
            CLIQ_ERR_ARGUMENT,
            "CLIQ_INTERFACE is \"%.80s\", but no such interface is up and has an address; see `ip address`",
            names);
    if (*count == 0)
        ips[(*count)++] = cq_loopback_ip;
    return CLIQ_OK;
}

cliq_status cq_resolve(const char *host, struct cq_ip *ips, size_t most, size_t *count) {
    struct addrinfo *found;
    const int error = getaddrinfo(host, NULL, &(struct addrinfo){.ai_socktype = SOCK_STREAM}, &found);
    if (error)
        return CQ_FAIL(CLIQ_ERR_SYSTEM, "cannot resolve \"%.100s\": %s", host, gai_strerror(error));
    *count = 0;
    for (const struct addrinfo *at = found; at && *count < most; at = at->ai_next)
        ips[(*count)++] = endpoint_of(at->ai_addr).ip;
    freeaddrinfo(found);
    return CLIQ_OK;
}

/* ---- Sockets ---- */

static void set_option(int fd, int level, int option, int value) {
    setsockopt(fd, level, option, &value, sizeof value);
}

/* Probes find a host that has dropped off the network in 8 s. While data is outstanding there are none; see
 * cq_net_is_cut_off. */
static void tune(int connection) {
    set_option(connection, IPPROTO_TCP, TCP_NODELAY, 1);
    set_option(connection, SOL_SOCKET, SO_KEEPALIVE, 1);
    set_option(connection, IPPROTO_TCP, TCP_KEEPIDLE, 3);
    set_option(connection, IPPROTO_TCP, TCP_KEEPINTVL, 1);
    set_option(connection, IPPROTO_TCP, TCP_KEEPCNT, 5);
}

static int open_socket(int family) {
    const int fd = socket(family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (fd >= 0)
        cq_keep_from_children(fd);
    return fd;
}

cliq_status cq_net_listen(struct cq_endpoint *endpoint, int *listener) {
    union socket_address address;
    socklen_t length = address_of(*endpoint, &address);
    if ((*listener = open_socket(address.any.sa_family)) < 0 && errno == EAFNOSUPPORT) {
        length = address_of((struct cq_endpoint){{{[10] = 0xff, 0xff}}, endpoint->port}, &address);
        *listener = open_socket(AF_INET);
    }
    if (*listener < 0)
        return cq_fail_system(errno, "make a TCP socket");
    set_option(*listener, SOL_SOCKET, SO_REUSEADDR, 1);
    if (address.any.sa_family == AF_INET6)
        set_option(*listener, IPPROTO_IPV6, IPV6_V6ONLY, 0);
    if (bind(*listener, &address.any, length) != 0 || listen(*listener, SOMAXCONN) != 0 ||
        getsockname(*listener, &address.any, &length) != 0) {
        const int error = errno;
        cq_close(listener);
        return error == EADDRINUSE ? CLIQ_PENDING : cq_fail_system(error, "listen on a TCP port");
    }
    endpoint->port = endpoint_of(&address.any).port;
    return CLIQ_OK;
}

cliq_status cq_net_accept(int listener, int *connection) {
    if ((*connection = accept4(listener, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC)) < 0)
        return errno != EAGAIN && cq_errno_is_limit(errno) ? cq_fail_system(errno, "accept a TCP connection")
                                                           : CLIQ_PENDING;
    cq_keep_from_children(*connection);
    tune(*connection);
    return CLIQ_OK;
}

int cq_net_dial(struct cq_endpoint endpoint, int *connection) {
    union socket_address address;
    const socklen_t length = address_of(endpoint, &address);
    if ((*connection = open_socket(address.any.sa_family)) < 0)
        return errno;
    tune(*connection);
    if (connect(*connection, &address.any, length) == 0 || errno == EINPROGRESS)
        return 0;
    const int error = errno;
    cq_close(connection);
    return error;
}

int cq_net_outcome(int connection) {
    int error = 0;
    return getsockopt(connection, SOL_SOCKET, SO_ERROR, &error, &(socklen_t){sizeof error}) == 0 ? error
                                                                                                 : errno;
}

bool cq_net_is_refused(struct cq_endpoint endpoint) {
    int probe = CQ_NO_FD;
    int error = cq_net_dial(endpoint, &probe);
    if (!error && poll(&(struct pollfd){probe, POLLOUT, 0}, 1, 10) > 0)
        error = cq_net_outcome(probe);
    cq_close(&probe);
    return error == ECONNREFUSED;
}

/* A process that is merely stopped has a kernel that still answers. */
bool cq_net_is_cut_off(int connection) {
    struct tcp_info facts;
    return getsockopt(connection, IPPROTO_TCP, TCP_INFO, &facts, &(socklen_t){sizeof facts}) == 0 &&
           facts.tcpi_last_ack_recv >= 8000 && facts.tcpi_last_data_recv >= 8000 &&
           (facts.tcpi_retransmits >= 2 || facts.tcpi_probes >= 2);
}

cliq_status cq_net_own_ip(int connection, struct cq_ip *ip) {
    union socket_address address = {0};
    if (getsockname(connection, &address.any, &(socklen_t){sizeof address}) != 0)
        return cq_fail_system(errno, "find a connection's address");
    *ip = endpoint_of(&address.any).ip;
    return CLIQ_OK;
}

bool cq_net_may_retry(void) {
    return errno == EAGAIN || errno == EINTR || errno == ENOMEM || errno == ENOBUFS;
}

/* Follows a send or a receive; returns whether to go on. A shortage gets a few more tries, whatever the
 * deadline. */
static bool await(int connection, ssize_t moved, short event, uint64_t deadline, int *shortages) {
    if (moved > 0)
        return true;
    if (moved == 0 || !cq_net_may_retry())
        return false;
    if (cq_errno_is_memory(errno) && ++*shortages <= 100) {
        cq_nap(CQ_MILLISECOND);
        return true;
    }
    if (cq_time_left(deadline) == 0)
        return false;
    const struct timespec span = cq_timespec(cq_min(cq_time_left(deadline), CQ_SECOND));
    ppoll(&(struct pollfd){connection, event, 0}, 1, &span, NULL);
    return true;
}

bool cq_net_write(int connection, const void *data, size_t bytes, uint64_t deadline) {
    int shortages = 0;
    for (size_t at = 0; at < bytes;) {
        const ssize_t moved = send(connection, (const char *)data + at, bytes - at, MSG_NOSIGNAL);
        if (!await(connection, moved, POLLOUT, deadline, &shortages))
            return false;
        at += moved > 0 ? (size_t)moved : 0;
    }
    return true;
}

bool cq_net_read(int connection, void *data, size_t bytes, uint64_t deadline) {
    int shortages = 0;
    for (size_t at = 0; at < bytes;) {
        const ssize_t moved = recv(connection, (char *)data + at, bytes - at, 0);
        if (!await(connection, moved, POLLIN, deadline, &shortages))
            return false;
        at += moved > 0 ? (size_t)moved : 0;
    }
    return true;
}
