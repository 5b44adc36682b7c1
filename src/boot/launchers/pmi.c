/* The PMI-1 wire protocol, as MPICH's Hydra serves it: lines of KEY=VALUE words on an inherited socket. Rank
 * 0 puts a random id in the job's store. An MPI library may use the socket before and after that. */
#include <dlfcn.h>
#include <errno.h>
#include <poll.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include "boot/job.h"
#include "boot/launchers/kind.h"

struct line {
    char text[1024];
};

struct talk {
    int fd;
    uint64_t deadline;
    struct line reply;
};

/* The session that this process opened, and has to close. */
static struct {
    pid_t owner;
    int fd;
    ino_t socket;
} session;

/* Slurm's server takes one session from each task, so that is left to MPI, and the job is treated as srun's.
 */
static bool applies(const struct cq_origin *marker) {
    return !cq_came_through_slurm(marker);
}

/* Calls MPI_Initialized or MPI_Finalized, which are the same in every MPI, if the program has one. */
static bool mpi_says(const char *question) {
    const void *address = dlsym(RTLD_DEFAULT, question);
    int (*ask)(int *);
    int answer = 0;
    memcpy(&ask, &address, sizeof ask);
    return address && ask(&answer) == 0 && answer;
}

static cliq_status fail_closed(void) {
    return CQ_FAIL(CLIQ_ERR_UNSUPPORTED,
                   "the socket to mpirun (PMI_FD) is closed; let wrappers pass it on, call cliq_init before "
                   "MPI_Finalize, and start one program in each rank");
}

/* Once the socket is closed its number may be reused, and nothing must be written to that. */
static cliq_status begin_talk(struct talk *talk, uint64_t timeout) {
    *talk = (struct talk){cq_variable_number("PMI_FD"), cq_deadline(timeout)};
    struct ucred peer;
    int type;
    if (getsockopt(talk->fd, SOL_SOCKET, SO_TYPE, &type, &(socklen_t){sizeof type}) != 0 ||
        getsockopt(talk->fd, SOL_SOCKET, SO_PEERCRED, &peer, &(socklen_t){sizeof peer}) != 0 ||
        type != SOCK_STREAM || peer.pid == getpid() || peer.uid == (uid_t)-1 || mpi_says("MPI_Finalized"))
        return fail_closed();
    return CLIQ_OK;
}

/* Follows a send or receive that moved nothing. */
static cliq_status await(const struct talk *talk, ssize_t result, short event) {
    if (result == 0 || (errno != EAGAIN && errno != EINTR))
        return fail_closed();
    const uint64_t now = cq_now();
    if (now >= talk->deadline)
        return CQ_FAIL(CLIQ_ERR_TIMEOUT,
                       "mpirun (PMI) did not answer in time; every rank must call cliq_init, "
                       "and CLIQ_TIMEOUT sets the limit");
    const struct timespec span = cq_timespec(cq_min(talk->deadline - now, CQ_SECOND));
    ppoll(&(struct pollfd){talk->fd, event, 0}, 1, &span, NULL);
    return CLIQ_OK;
}

static cliq_status say(const struct talk *talk, const char *request) {
    for (size_t left = strlen(request); left > 0;) {
        const ssize_t sent = send(talk->fd, request, left, MSG_NOSIGNAL | MSG_DONTWAIT);
        if (sent <= 0) {
            CQ_TRY(await(talk, sent, POLLOUT));
            continue;
        }
        request += sent;
        left -= (size_t)sent;
    }
    return CLIQ_OK;
}

/* A byte at a time, since what follows the line is not ours. */
static cliq_status hear(struct talk *talk) {
    char *text = talk->reply.text;
    for (size_t length = 0; length < sizeof talk->reply.text;) {
        const ssize_t got = recv(talk->fd, text + length, 1, MSG_DONTWAIT);
        if (got <= 0) {
            CQ_TRY(await(talk, got, POLLIN));
        } else if (text[length++] == '\n') {
            text[length - 1] = '\0';
            return CLIQ_OK;
        }
    }
    return CQ_FAIL(CLIQ_ERR_SYSTEM, "mpirun (PMI) sent a line of more than %zu bytes",
                   sizeof talk->reply.text);
}

/* Empty if the reply lacks the key. */
static struct line field(const struct talk *talk, const char *key) {
    struct line value = {""};
    const size_t key_length = strlen(key);
    for (const char *word = talk->reply.text; *word; word += strspn(word, " ")) {
        const size_t length = strcspn(word, " ");
        if (strncmp(word, key, key_length) == 0 && word[key_length] == '=') {
            memcpy(value.text, word + key_length + 1, length - key_length - 1);
            break;
        }
        word += length;
    }
    return value;
}

static cliq_status ask(struct talk *talk, const char *request, const char *answer) {
    CQ_TRY(say(talk, request));
    CQ_TRY(hear(talk));
    const struct line result = field(talk, "rc");
    if (strcmp(field(talk, "cmd").text, answer) != 0 || (result.text[0] && strcmp(result.text, "0") != 0))
        return CQ_FAIL(CLIQ_ERR_UNSUPPORTED, "mpirun (PMI) sent \"%.100s\" in place of %s; use `cliq run`",
                       talk->reply.text, answer);
    return CLIQ_OK;
}

/* Hydra takes an exit without this for a crash, and closes the socket after it. So it comes last, and is left
 * to MPI if that has begun. */
__attribute__((destructor)) static void close_session(void) {
    struct stat now;
    if (session.owner != getpid() || fstat(session.fd, &now) != 0 || now.st_ino != session.socket ||
        mpi_says("MPI_Initialized"))
        return;
    struct talk talk = {session.fd, cq_deadline(CQ_LAUNCHER_PATIENCE)};
    ask(&talk, "cmd=finalize\n", "finalize_ack");
}

static cliq_status open_session(struct talk *talk) {
    struct stat socket;
    CQ_TRY(ask(talk, "cmd=init pmi_version=1 pmi_subversion=1\n", "response_to_init"));
    if (fstat(talk->fd, &socket) != 0)
        return fail_closed();
    session.fd = talk->fd;
    session.socket = socket.st_ino;
    session.owner = getpid();
    return CLIQ_OK;
}

static cliq_status share_id(struct talk *talk, struct cq_seat *seat) {
    char request[sizeof(struct line) + sizeof(struct cq_id_text) + 128];
    CQ_TRY(ask(talk, "cmd=get_my_kvsname\n", "my_kvsname"));
    const struct line store = field(talk, "kvsname");
    if (seat->rank == 0) {
        const int local_size = cq_variable_number("MPI_LOCALNRANKS");
        struct cq_id_text invitation;
        CQ_TRY(cq_seat_invite(local_size > 0 && local_size < seat->size, seat, &invitation));
        snprintf(request, sizeof request, "cmd=put kvsname=%s key=cliq-id value=%s\n", store.text,
                 invitation.text);
        CQ_TRY(ask(talk, request, "put_result"));
    }
    CQ_TRY(ask(talk, "cmd=barrier_in\n", "barrier_out"));
    snprintf(request, sizeof request, "cmd=get kvsname=%s key=cliq-id\n", store.text);
    CQ_TRY(ask(talk, request, "get_result"));
    if (!cq_invitation_from_text(field(talk, "value").text, &seat->id, &seat->venue))
        return CQ_FAIL(CLIQ_ERR_MISMATCH, "mpirun (PMI) holds no valid id; all ranks need the same cliq");
    return CLIQ_OK;
}

static cliq_status exchange(struct cq_seat *seat) {
    struct talk talk;
    CQ_TRY(cq_seat_from_variables(seat, "mpirun", "PMI_RANK", "PMI_SIZE"));
    CQ_TRY(begin_talk(&talk, seat->timeout));
    CQ_TRY(open_session(&talk));
    const cliq_status status = share_id(&talk, seat);
    if (status == CLIQ_ERR_TIMEOUT) /* an answer is still due, so a farewell would only wait behind it */
        session.owner = 0;
    return status;
}

static cliq_status find_seat(struct cq_seat *seat) {
    static struct cq_kept_seat kept;
    return cq_seat_once(&kept, exchange, seat);
}

static cliq_status end_job(const struct cq_ending *ending) {
    struct talk talk;
    CQ_TRY(begin_talk(&talk, CQ_LAUNCHER_PATIENCE));
    return say(&talk, cq_phrase("cmd=abort exitcode=%d\n", cq_job_exit_status(ending->code)).text);
}

const struct cq_launcher cq_pmi = {"PMI_FD", {"MPI_LOCALRANKID", "PMI_RANK"}, applies, find_seat, end_job};
