/* A bad argument is named, and is no fault. */
#include <math.h>
#include <pthread.h>

#include "support/ranks.h"
#include "support/reference.h"

static void misuse_allreduce(cliq_comm *comm) {
    float a[8] = {0};
    REFUSED(cliq_allreduce(NULL, a, a, 1, CLIQ_F32, CLIQ_SUM, CLIQ_NOW), "cliq_allreduce: comm");
    REFUSED(cliq_allreduce(comm, NULL, a, 1, CLIQ_F32, CLIQ_SUM, CLIQ_NOW), "in is NULL");
    REFUSED(cliq_allreduce(comm, a, NULL, 1, CLIQ_F32, CLIQ_SUM, CLIQ_NOW), "out is NULL");
    REFUSED(cliq_allreduce(comm, (char *)a + 1, a + 4, 1, CLIQ_F32, CLIQ_SUM, CLIQ_NOW), "in (", "aligned");
    REFUSED(cliq_allreduce(comm, a, a + 1, 2, CLIQ_F32, CLIQ_SUM, CLIQ_NOW), "overlap");
    REFUSED(cliq_allreduce(comm, a, a, SIZE_MAX, CLIQ_F32, CLIQ_SUM, CLIQ_NOW), "count");
    REFUSED(cliq_allreduce(comm, a, a, SIZE_MAX / 4 + 2, CLIQ_F32, CLIQ_SUM, CLIQ_NOW), "count");
    REFUSED(cliq_allreduce(comm, a, a, 1, (cliq_type)0, CLIQ_SUM, CLIQ_NOW), "type is 0");
    REFUSED(cliq_allreduce(comm, a, a, 1, (cliq_type)-1, CLIQ_SUM, CLIQ_NOW), "type is -1");
    REFUSED(cliq_allreduce(comm, a, a, 1, CLIQ_F32, 0, CLIQ_NOW), "op is 0");
    REFUSED(cliq_allreduce(comm, a, a, 1, CLIQ_F32, 99999, CLIQ_NOW), "op is 99999");
    REFUSED(cliq_allreduce(comm, a, a, 1, CLIQ_F32, CLIQ_SUM, (cliq_when){9}), "when");
    REFUSED(cliq_barrier(comm, (cliq_when){0, 1}), "cliq_barrier: when");
    EXPECT(cliq_barrier(comm, cliq_on(NULL)), CLIQ_ERR_UNSUPPORTED, "GPU");
    for (cliq_type type = CLIQ_BYTE; cliq_type_name(type); type++) {
        for (cliq_op op = CLIQ_SUM; cliq_op_name(op); op++) {
            if (!makes_sense(type, op))
                REFUSED(cliq_allreduce(comm, NULL, NULL, 0, type, op, CLIQ_NOW), cliq_type_name(type),
                        cliq_op_name(op));
        }
    }
}

static void misuse_the_rest(cliq_comm *comm) {
    cliq_win *win;
    int fd;
    char header[1] = "";
    REFUSED(cliq_win_create(NULL, 1, CLIQ_HOST, NULL, &win), "comm");
    REFUSED(cliq_win_create(comm, 1, (cliq_space)5, NULL, &win), "space");
    REFUSED(cliq_win_create(comm, 1, CLIQ_HOST, NULL, NULL), "win is NULL");
    REFUSED(cliq_win_create(comm, 1, CLIQ_HOST, &(cliq_win_options){0}, &win), "options->size");
    REFUSED(cliq_fd_send(comm, NULL, 1, -1, 0), "header");
    REFUSED(cliq_fd_send(comm, header, CLIQ_FD_HEADER_MAX + 1, -1, 0), "bytes");
    REFUSED(cliq_fd_send(comm, header, 1, 999, 0), "fd 999");
    REFUSED(cliq_fd_send(comm, header, 1, -1, 2), "to is 2");
    REFUSED(cliq_fd_recv(comm, header, 1, -1, 0, NULL, &fd), "from is -1");
    REFUSED(cliq_fd_recv(comm, header, 1, 0, NAN, NULL, &fd), "seconds");
    REFUSED(cliq_fd_recv(comm, header, 1, 0, 0, NULL, NULL), "fd is NULL");
    REFUSED(cliq_comm_status(NULL, NULL), "comm");
    REFUSED(cliq_comm_abort(comm, 1, NULL, 0x80), "flags");
}

static void misuse_on_one_rank(struct rank *self) {
    if (self->rank == 1) {
        misuse_allreduce(self->comm);
        misuse_the_rest(self->comm);
    }
    int32_t value = 1;
    OK(cliq_allreduce(self->comm, NULL, NULL, 0, CLIQ_I32, CLIQ_SUM, CLIQ_NOW));
    OK(cliq_allreduce(self->comm, &value, &value, 1, CLIQ_I32, CLIQ_SUM, CLIQ_NOW));
    CHECK(value == 2);
}

TEST(a_bad_call_leaves_the_communicator_usable) {
    RUN(2, misuse_on_one_rank);
}

TEST(bad_arguments_at_creation) {
    cliq_id id;
    cliq_comm *comm;
    REFUSED(cliq_id_create(NULL, NULL), "id");
    OK(cliq_id_create(NULL, &id));
    REFUSED(cliq_init(NULL, NULL), "world");
    REFUSED(cliq_comm_create(NULL, 0, 1, NULL, &comm), "id");
    REFUSED(cliq_comm_create(&(cliq_id){{0}}, 0, 1, NULL, &comm), "id");
    REFUSED(cliq_comm_create(&id, 0, 0, NULL, &comm), "size");
    REFUSED(cliq_comm_create(&id, 2, 2, NULL, &comm), "rank is 2");
    REFUSED(cliq_comm_create(&id, 0, 1, NULL, NULL), "comm");
    EXPECT(cliq_comm_create(&id, 0, 65, NULL, &comm), CLIQ_ERR_LIMIT, "64");
    REFUSED(cliq_init(&(cliq_options){sizeof(cliq_options), .timeout = -2}, &comm), "timeout");
    REFUSED(cliq_init(&(cliq_options){sizeof(cliq_options), .timeout = NAN}, &comm), "timeout");
    REFUSED(cliq_init(&(cliq_options){sizeof(cliq_options), .gpu = -2}, &comm), "gpu");
    CHECK(cliq_init(&(cliq_options){sizeof(cliq_options), .gpu = CLIQ_GPU(999)}, &comm) > CLIQ_PENDING &&
          !comm);
    id.bytes[20] ^= 1;
    REFUSED(cliq_comm_create(&id, 0, 1, NULL, &comm), "damaged");
}

TEST(option_structs_may_be_older_or_newer) {
    cliq_comm *comm;
    struct {
        cliq_options known;
        uint64_t unknown;
    } newer = {{sizeof newer}, 0};
    OK(cliq_init(&newer.known, &comm));
    OK(cliq_comm_free(comm));
    newer.unknown = 1;
    EXPECT(cliq_init(&newer.known, &comm), CLIQ_ERR_UNSUPPORTED, "options");
    OK(cliq_init(&(cliq_options){offsetof(cliq_options, gpu), .gpu = -2}, &comm));
    OK(cliq_comm_free(comm));
}

TEST(queries_accept_anything) {
    CHECK(cliq_rank(NULL) == -1 && cliq_size(NULL) == -1 && !cliq_win_ptr(NULL, 0) &&
          cliq_win_size(NULL) == 0);
    OK(cliq_comm_free(NULL));
    OK(cliq_win_free(NULL));
    CHECK(cliq_type_size((cliq_type)99) == 0 && !cliq_type_name((cliq_type)99) && !cliq_op_name(99));
    CHECK(strcmp(cliq_status_name(CLIQ_ERR_TRUNCATED), "CLIQ_ERR_TRUNCATED") == 0 &&
          cliq_status_name((cliq_status)99));
}

static void *enter_barrier(void *comm) {
    CHECK(strcmp(cliq_last_error(), "") == 0); /* messages belong to their thread */
    OK(cliq_barrier(comm, CLIQ_NOW));
    return NULL;
}

static void overlap_two_collectives(struct rank *self) {
    int fd;
    if (self->rank == 1) {
        OK(cliq_fd_recv(self->comm, NULL, 0, 0, CLIQ_FOREVER, NULL, &fd));
        OK(cliq_barrier(self->comm, CLIQ_NOW));
        return;
    }
    pthread_t thread;
    REFUSED(cliq_barrier(NULL, CLIQ_NOW), "comm");
    CHECK(pthread_create(&thread, NULL, enter_barrier, self->comm) == 0);
    sleep_for(0.5);
    REFUSED(cliq_barrier(self->comm, CLIQ_NOW), "another thread");
    OK(cliq_fd_send(self->comm, NULL, 0, -1, 1));
    pthread_join(thread, NULL);
}

TEST(two_collectives_at_once_are_refused) {
    RUN(2, overlap_two_collectives);
}
