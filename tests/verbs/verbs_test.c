/* What is particular to verbs, on the two Soft-RoCE devices of rxe-vm. */
#include <fcntl.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <unistd.h>

#include "support/ranks.h"
#include "verbs/spy.h"

static void use_verbs(void) {
    setenv("CLIQ_LINKS", "verbs", 1);
    start_spying();
}

static cliq_win *make_window(const struct rank *self, size_t bytes, uint64_t ports) {
    cliq_win *win;
    OK(cliq_win_create(self->comm, bytes, CLIQ_HOST, &(cliq_win_options){sizeof(cliq_win_options), 0, ports},
                       &win));
    return win;
}

static void end_window(const struct rank *self, cliq_win *win) {
    OK(cliq_barrier(self->comm, CLIQ_NOW));
    OK(cliq_win_free(win));
}

/* ---- Ports ---- */

static cliq_status open_adapters(struct cq_adapters *adapters, int turn) {
    struct cq_settings settings;
    OK(cq_settings_read(&settings));
    return cq_adapters_open(adapters, &settings, NULL, turn);
}

/* A bit for each port that a rank takes. */
static int ports_under(const char *names, int turn) {
    struct cq_adapters adapters;
    int ports = 0;
    setenv("CLIQ_RDMA_PORTS", names, 1);
    OK(open_adapters(&adapters, turn));
    for (int i = 0; i < adapters.count; i++)
        ports |= 1 << adapters.index[i];
    cq_adapters_close(&adapters);
    return ports;
}

TEST(ports_are_listed_and_chosen) {
    cliq_rdma_port port;
    int index;
    OK(cliq_rdma_find("rxe1:1", &index));
    OK(cliq_rdma_describe(index, &port));
    CHECK(index == 1 && strcmp(port.device, "rxe1") == 0 && port.port == 1 && port.is_active &&
          port.is_ethernet);
    CHECK(port.gid_index > 0 && memcmp(port.gid + 10, (unsigned char[]){255, 255, 192, 0, 2, 2}, 6) == 0);
    OK(cliq_rdma_find("rxe0", &index));
    CHECK(index == 0);
    REFUSED(cliq_rdma_find("rxe0:2", &index), "rxe0:2");
    REFUSED(cliq_rdma_describe(2, &port), "2 RDMA ports");

    CHECK(ports_under("", 0) == 1 && ports_under("", 1) == 2 && ports_under("rxe", 1) == 3);
    CHECK(ports_under(" RXE1:1\r", 0) == 2 && ports_under("^rxe1", 1) == 1 &&
          ports_under("=rxe,rxe1", 0) == 2);
    setenv("CLIQ_RDMA_PORTS", "mlx5_0", 1);
    REFUSED(open_adapters(&(struct cq_adapters){0}, 0), "CLIQ_RDMA_PORTS", "mlx5_0");
    unsetenv("CLIQ_RDMA_PORTS");

    setenv("CLIQ_RDMA_GID", "0", 1);
    OK(cliq_rdma_describe(1, &port));
    CHECK(port.gid_index == 0 && port.gid[0] == 0xfe);
    setenv("CLIQ_RDMA_GID", "99", 1);
    REFUSED(open_adapters(&(struct cq_adapters){0}, 0), "CLIQ_RDMA_GID");
}

static struct ibv_ah_attr connect_to(struct cq_rail_address peer, bool is_in_own_subnet) {
    struct cq_adapters adapters;
    struct cq_rail *rail;
    struct cq_rail_address own;
    OK(open_adapters(&adapters, 0));
    CHECK(adapters.fabric == CQ_INFINIBAND && adapters.index[0] == 1); /* it is preferred */
    OK(cq_rail_create(adapters.adapter[0], 0, &rail, &own));
    CHECK(own.lid == 17);
    memcpy(peer.gid, own.gid, is_in_own_subnet ? 8 : 0);
    OK(cq_rail_connect(rail, &peer));
    cq_rail_destroy(rail);
    cq_adapters_close(&adapters);
    return spy.connection.ah_attr;
}

TEST(infiniband_is_addressed_by_lid_within_a_subnet) {
    const struct cq_rail_address peer = {{0x20, [15] = 9}, 5, 6, 1 << 20, 33, IBV_MTU_512, 4};
    start_spying();
    spy.is_infiniband = true;
    setenv("CLIQ_RDMA_LEVEL", "3", 1);
    struct ibv_ah_attr route = connect_to(peer, true);
    CHECK(!route.is_global && route.dlid == 33 && route.sl == 3 && route.port_num == 1);
    CHECK(spy.connection.path_mtu == IBV_MTU_512 && spy.connection.max_rd_atomic == 4);
    route = connect_to(peer, false);
    CHECK(route.is_global && memcmp(route.grh.dgid.raw, peer.gid, 16) == 0);
    spy.needs_global_route = true;
    CHECK(connect_to(peer, true).is_global);
}

/* ---- Device memory ---- */

static bool gpu_exports;

static cliq_status export_dmabuf(char *address, size_t bytes, int *fd, uint64_t *offset) {
    (void)address, (void)bytes;
    *fd = gpu_exports ? open("/dev/null", O_RDONLY | O_CLOEXEC) : -1;
    *offset = 24;
    return gpu_exports ? CLIQ_OK : CLIQ_ERR_DEVICE;
}

static cliq_status push_context(void *context) {
    (void)context;
    return CLIQ_OK;
}

static void pop_context(void) {}

static int relax_capture(void) {
    return 0;
}

static void restore_capture(int mode) {
    (void)mode;
}

TEST(device_memory_is_tried_as_a_dmabuf_and_then_as_peer_memory) {
    static char memory[5000];
    static const struct cq_driver driver = {.push_context = push_context,
                                            pop_context,
                                            relax_capture,
                                            restore_capture,
                                            .export_dmabuf = export_dmabuf};
    struct cq_adapters adapters;
    struct cq_registration registration;
    start_spying();
    OK(open_adapters(&adapters, 0));
    const int descriptors = count_entries("/proc/self/fd");
    for (int ways = 0; ways < 8; ways++) {
        gpu_exports = ways & 1;
        spy = (struct spy){.takes_dmabuf = ways & 2, .refuses_memory = ways & 4};
        const bool is_dmabuf = gpu_exports && spy.takes_dmabuf;
        OK(cq_rdma_register(&adapters, 1, &(struct cq_gpu){&driver}, memory, sizeof memory, &registration));
        CHECK(spy.dmabufs == gpu_exports && spy.dmabuf_offset == (gpu_exports ? 24 : 0));
        CHECK(spy.plain_registrations == !is_dmabuf &&
              registration.rails == (is_dmabuf || !spy.refuses_memory));
        cq_rdma_deregister(&registration);
    }
    CHECK(count_entries("/proc/self/fd") == descriptors);
    cq_adapters_close(&adapters);
}

/* ---- Work requests ---- */

static void count_work(struct rank *self) {
    cliq_win *win = make_window(self, MIB, 0);
    char *own = cliq_win_ptr(win, self->rank);
    cliq_piece pieces[40];
    CHECK(spy.connection.ah_attr.grh.traffic_class == 96 && spy.connection.ah_attr.grh.sgid_index > 0);
    for (size_t i = 0; i < COUNT_OF(pieces); i++)
        pieces[i] = (cliq_piece){own + 2000 * i, 1000, 3000 * i};
    OK(cliq_barrier(self->comm, CLIQ_NOW));
    if (self->rank == 1) { /* it sends nothing meanwhile, so rank 0 posts only its own work */
        for (int channel = 0; channel < 3; channel++)
            OK(cliq_wait_signal(win, 0, channel, CLIQ_FOREVER, CLIQ_NOW));
        end_window(self, win);
        return;
    }
    spy = (struct spy){0};
    OK(cliq_put_signal(win, own + 5, 100000, 1, 0, 0, CLIQ_NOW));
    CHECK(spy.posts == 1 && spy.requests == 2 && spy.latest_source == (uintptr_t)own + 5 && spy.inlined == 1);
    OK(cliq_put_batch(win, pieces, COUNT_OF(pieces), 1, 1, CLIQ_NOW));
    CHECK(spy.posts == 2 && spy.requests == 43 && spy.signalled == 2);

    spy = (struct spy){0};
    for (int i = 0; i < 300; i++)
        OK(cliq_put(win, &i, sizeof i, 1, 0, CLIQ_NOW));
    CHECK(spy.inlined == 300 && spy.signalled < 10);
    OK(cliq_put_notice(win, own, 1000, 1, 0, 0, CLIQ_NOW));
    OK(cliq_fetch_add(win, 1, 0, 1, NULL, CLIQ_NOW));
    OK(cliq_get(win, own, 1000, 1, 0, CLIQ_NOW));
    CHECK(spy.immediates == 1 && spy.atomics == 1 && spy.reads == 1 && spy.requests == 303);
    OK(cliq_put_signal(win, NULL, 0, 1, 0, 2, CLIQ_NOW));
    end_window(self, win);
}

TEST(a_put_and_its_signal_take_one_post_and_no_copy) {
    use_verbs();
    setenv("CLIQ_RDMA_CLASS", "96", 1);
    RUN(2, count_work);
}

/* Soft-RoCE's longest message has 8 MiB. */
static void put_over_two_cards(struct rank *self) {
    for (uint64_t ports = 0; ports <= 2; ports += 2) {
        const size_t bytes = ports ? 8 * MIB + 8 : MIB;
        cliq_win *win = make_window(self, bytes, ports);
        uint64_t *own = cliq_win_ptr(win, self->rank);
        spy.written[0] = spy.written[1] = 0;
        for (size_t i = 0; self->rank == 0 && i < bytes / 8; i++)
            own[i] = ~i;
        OK(self->rank ? cliq_wait_signal(win, 0, 0, CLIQ_FOREVER, CLIQ_NOW)
                      : cliq_put_signal(win, own, bytes, 1, 0, 0, CLIQ_NOW));
        for (size_t i = bytes / 8; i-- > 0;)
            CHECK(own[i] == ~i);
        CHECK(self->rank ||
              (spy.written[0] == (ports ? 0 : bytes / 2) && spy.written[1] == bytes - spy.written[0]));
        end_window(self, win);
    }
    REFUSED(cliq_win_create(self->comm, 8, CLIQ_HOST, &(cliq_win_options){sizeof(cliq_win_options), 0, 4},
                            &(cliq_win *){NULL}),
            "rdma_ports");
}

TEST(a_window_is_striped_or_keeps_to_its_cards) {
    use_verbs();
    setenv("CLIQ_RDMA_PORTS", "rxe0,rxe1", 1);
    RUN(2, put_over_two_cards);
}

static void reach_a_stopped_rank(struct rank *self) {
    cliq_win *win = make_window(self, 8, 0);
    pid_t target = getpid();
    uint64_t word = 5;
    OK(cliq_broadcast(self->comm, &target, sizeof target, CLIQ_BYTE, 1, CLIQ_NOW));
    if (self->rank == 0) {
        CHECK(kill(target, SIGSTOP) == 0);
        sleep_for(0.2);
        OK(cliq_put(win, &word, 8, 1, 0, CLIQ_NOW));
        OK(cliq_flush(win, 1, CLIQ_NOW));
        OK(cliq_fetch_replace(win, 1, 0, 6, &word, CLIQ_NOW));
        CHECK(word == 5);
        OK(cliq_get(win, &word, 8, 1, 0, CLIQ_NOW));
        CHECK(word == 6 && kill(target, SIGCONT) == 0);
    }
    end_window(self, win);
}

TEST(the_card_serves_a_stopped_rank) {
    use_verbs();
    RUN(2, reach_a_stopped_rank);
}

/* ---- Failures ---- */

static void break_a_rail(struct rank *self) {
    const bool by_freeing = *(bool *)self->data;
    cliq_win *win = make_window(self, 8, 0);
    if (self->rank == 1 && by_freeing)
        OK(cliq_win_free(win));
    OK(cliq_barrier(self->comm, CLIQ_NOW));
    spy.refuses_posts = self->rank == 0 && !by_freeing;
    const cliq_status status = self->rank ? cliq_recv(self->comm, NULL, 0, 0, 0, NULL, CLIQ_NOW)
                                          : cliq_get(win, &(int){0}, 4, 1, 0, CLIQ_NOW);
    EXPECT(status, by_freeing ? CLIQ_ERR_PEER : CLIQ_ERR_SYSTEM, "rank 0 to rank 1", "rxe0 port 1",
           by_freeing ? "remote access error" : "post work");
    OK(cliq_win_free(self->rank == 1 && by_freeing ? NULL : win));
}

TEST(errors_name_the_port_the_peer_and_the_status) {
    use_verbs();
    RUN(2, break_a_rail, .data = &(bool){true});
    RUN(2, break_a_rail, .data = &(bool){false});
}

static void limit_locking(rlim_t bytes) {
    CHECK(setrlimit(RLIMIT_MEMLOCK, &(struct rlimit){bytes, bytes}) == 0 && setuid(65534) == 0);
}

static void lock_too_much(struct rank *self) {
    EXPECT(cliq_win_create(self->comm, 5 * MIB, CLIQ_HOST, NULL, &(cliq_win *){NULL}), CLIQ_ERR_LIMIT,
           "4194304", "5242880", "ulimit -l");
    end_window(self, make_window(self, 8, 0));
}

TEST(a_low_limit_on_locked_memory_is_explained) {
    use_verbs();
    limit_locking(4 * MIB);
    RUN(2, lock_too_much);
}

static void fail_to_start(struct rank *self) {
    EXPECT(cliq_comm_create(&self->id, self->rank, self->size, NULL, &self->comm), CLIQ_ERR_LIMIT,
           "ulimit -l");
}

static void put_without_a_card(struct rank *self) {
    cliq_win *win = make_window(self, 8, 0);
    OK(cliq_fetch_add(win, 0, 0, 1, NULL, CLIQ_NOW));
    OK(cliq_barrier(self->comm, CLIQ_NOW));
    CHECK(self->rank || *(uint64_t *)cliq_win_ptr(win, 0) == (uint64_t)self->size);
    CHECK(spy.atomics == 0 && (spy.posts > 0) == (self->size == 3 && self->rank != 2));
    end_window(self, win);
}

static void hide_cards_of_rank_2(struct rank *self) {
    spy.is_absent = self->rank == 2;
}

TEST(ranks_that_cannot_use_a_card_take_tcp_if_they_may) {
    use_verbs();
    setenv("CLIQ_LINKS", "tcp,verbs", 1);
    RUN(3, put_without_a_card, .before = hide_cards_of_rank_2);
    limit_locking(0);
    RUN(2, put_without_a_card);
    setenv("CLIQ_LINKS", "verbs", 1);
    RUN(2, fail_to_start, .by_hand = true);
}
