/* PMIx, as Open MPI's mpirun and `srun --mpi=pmix` serve it. Rank 0 puts a random id in the job's store. An
 * MPI library may use PMIx before and after that. */
#include <dlfcn.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/library.h"
#include "base/thread.h"
#include "boot/job.h"
#include "boot/launchers/kind.h"
#include "boot/launchers/pmix_abi.h"

static const char library[] = "libpmix.so.2";
static const char id_key[] = "cliq.id";

static struct cq_pmix_calls pmix;
static struct cq_pmix_proc self;

/* ---- The library ---- */

static cliq_status check(int result, const char *call) {
    if (result == CQ_PMIX_SUCCESS)
        return CLIQ_OK;
    return CQ_FAIL(CLIQ_ERR_SYSTEM,
                   "PMIx_%s failed with %s; see the launcher's output, put its own %s on LD_LIBRARY_PATH, or "
                   "use `cliq run`",
                   call, pmix.Error_string(result), library);
}

static cliq_status load(void) {
#define SYMBOL(name)                                                                                         \
    {                                                                                                        \
        "PMIx_" #name, offsetof(struct cq_pmix_calls, name)                                                  \
    }
    static const struct cq_symbol symbols[] = {SYMBOL(Init), SYMBOL(Finalize),    SYMBOL(Abort),
                                               SYMBOL(Put),  SYMBOL(Commit),      SYMBOL(Fence),
                                               SYMBOL(Get),  SYMBOL(Error_string)};
#undef SYMBOL
    /* Open MPI 5 says where its libraries are. A process must not have two copies, though. */
    const char *folder = secure_getenv("OMPI_LIBDIR_LOC");
    if (folder && !cq_library_is_loaded(library) &&
        cq_library_load(cq_phrase("%s/%s", folder, library).text, symbols, CQ_COUNT_OF(symbols), &pmix) ==
            CLIQ_OK)
        return CLIQ_OK;
    if (cq_library_load(library, symbols, CQ_COUNT_OF(symbols), &pmix) == CLIQ_OK)
        return CLIQ_OK;
    return CQ_FAIL(
        CLIQ_ERR_UNSUPPORTED,
        "the launcher (mpirun or srun) speaks PMIx, but %s; install libpmix2, put the launcher's own "
        "on LD_LIBRARY_PATH, or use `cliq run`",
        cq_error());
}

/* The caller frees the result's string, if it is one. */
static cliq_status get(uint32_t rank, const char *key, uint16_t type, struct cq_pmix_value *result) {
    struct cq_pmix_proc owner = self;
    struct cq_pmix_value *value = NULL;
    owner.rank = rank;
    CQ_TRY(check(pmix.Get(&owner, key, NULL, 0, &value), cq_phrase("Get of %s", key).text));
    *result = *value;
    free(value);
    if (result->type != type)
        return CQ_FAIL(CLIQ_ERR_UNSUPPORTED, "PMIx gave %s as type %u; use `cliq run`", key, result->type);
    return CLIQ_OK;
}

/* ---- Errands: PMIx's calls have no deadline, so they run on a thread that can be left behind ---- */

struct errand {
    cliq_status (*run)(struct errand *);
    struct cq_seat seat;
    int code;
    char message[CQ_MESSAGE_MAX]; /* for the launcher; afterwards, what went wrong */
    cliq_status status;
    atomic_bool is_done;
};

/* The process that holds a connection for cliq. PMIx counts its users. */
static _Atomic pid_t holder;

/* For a later MPI_Init to work, cliq must stay connected, since PMIx 4 cannot connect a second time. Open MPI
 * 5 is the exception: it fails if it finds a connection. */
static bool must_let_go(void) {
    return getenv("OMPI_VERSION") ||
           (dlsym(RTLD_DEFAULT, "ompi_mpi_comm_world") && dlsym(RTLD_DEFAULT, "MPI_Session_init"));
}

static cliq_status let_go(struct errand *errand) {
    (void)errand;
    atomic_store(&holder, 0);
    return check(pmix.Finalize(NULL, 0), "Finalize");
}

static void let_go_at_exit(void);

static cliq_status run_connected(struct errand *errand) {
    if (atomic_load(&holder))
        return errand->run(errand);
    CQ_TRY(load());
    CQ_TRY(check(pmix.Init(&self, NULL, 0), "Init"));
    const cliq_status status = errand->run(errand);
    if (must_let_go() || atexit(let_go_at_exit) != 0)
        pmix.Finalize(NULL, 0);
    else
        atomic_store(&holder, getpid());
    return status;
}

static void *run_errand(void *argument) {
    struct errand *errand = argument;
    errand->status = run_connected(errand);
    snprintf(errand->message, sizeof errand->message, "%s", cq_error());
    atomic_store(&errand->is_done, true);
    return NULL;
}

/* The errand must be static, and be sent only once. */
static cliq_status send_errand(struct errand *errand, uint64_t timeout) {
    const uint64_t start = cq_now();
    pthread_t thread;
    CQ_TRY(cq_thread_start("cliq-pmix", run_errand, errand, &thread));
    while (!atomic_load(&errand->is_done)) {
        const uint64_t waited = cq_now() - start;
        if (waited >= timeout) {
            pthread_detach(thread);
            return CQ_FAIL(CLIQ_ERR_TIMEOUT,
                           "the launcher (PMIx) did not answer in time; every rank must call "
                           "cliq_init, and CLIQ_TIMEOUT sets the limit");
        }
        cq_nap(cq_min(waited / 16 + 100 * CQ_MICROSECOND, 10 * CQ_MILLISECOND));
    }
    pthread_join(thread, NULL);
    return errand->status == CLIQ_OK ? CLIQ_OK : CQ_FAIL(errand->status, "%s", errand->message);
}

/* mpirun takes an exit without this for a crash. */
static void let_go_at_exit(void) {
    static struct errand errand = {let_go};
    if (atomic_load(&holder) == getpid())
        send_errand(&errand, CQ_LAUNCHER_PATIENCE);
}

/* ---- The launcher ---- */

static bool applies(const struct cq_origin *marker) {
    const char *job = getenv(cq_pmix.marker);
    const struct cq_phrase step = cq_phrase("slurm.pmix.%d.%d", cq_variable_number("SLURM_JOB_ID"),
                                            cq_variable_number("SLURM_STEP_ID"));
    return !cq_came_through_slurm(marker) || (job && strcmp(job, step.text) == 0);
}

static cliq_status share_id(bool spans_hosts, struct cq_seat *seat) {
    static const struct cq_pmix_info collect = {"pmix.collect", 0, {CQ_PMIX_BOOL, {.flag = true}}};
    if (seat->rank == 0) {
        struct cq_id_text id;
        CQ_TRY(cq_seat_invite(spans_hosts, seat, &id));
        struct cq_pmix_value value = {CQ_PMIX_STRING, {.string = id.text}};
        CQ_TRY(check(pmix.Put(CQ_PMIX_GLOBAL, id_key, &value), "Put"));
    }
    CQ_TRY(check(pmix.Commit(), "Commit"));
    CQ_TRY(check(pmix.Fence(NULL, 0, &collect, 1), "Fence"));
    if (seat->rank == 0)
        return CLIQ_OK;

    struct cq_pmix_value value;
    CQ_TRY(get(0, id_key, CQ_PMIX_STRING, &value));
    const bool is_valid =
        value.data.string && cq_invitation_from_text(value.data.string, &seat->id, &seat->venue);
    free(value.data.string);
    if (!is_valid)
        return CQ_FAIL(CLIQ_ERR_MISMATCH,
                       "the launcher (PMIx) holds no valid id; all ranks need the same cliq");
    return CLIQ_OK;
}

static cliq_status join(struct errand *errand) {
    struct cq_pmix_value size;
    struct cq_pmix_value local_size;
    CQ_TRY(get(CQ_PMIX_WHOLE_JOB, "pmix.job.size", CQ_PMIX_UINT32, &size));
    CQ_TRY(get(CQ_PMIX_WHOLE_JOB, "pmix.local.size", CQ_PMIX_UINT32, &local_size));
    if (self.rank >= size.data.uint32 || size.data.uint32 > INT32_MAX)
        return CQ_FAIL(CLIQ_ERR_SYSTEM, "PMIx gave rank %u of %u; use `cliq run`", self.rank,
                       size.data.uint32);
    errand->seat.rank = (int)self.rank;
    errand->seat.size = (int)size.data.uint32;
    CQ_TRY(share_id(local_size.data.uint32 < size.data.uint32, &errand->seat));
    return check(pmix.Fence(NULL, 0, NULL, 0),
                 "Fence"); /* a server may drop the data of a rank that has left */
}

static cliq_status exchange(struct cq_seat *seat) {
    static struct errand errand = {join};
    errand.seat = *seat;
    CQ_TRY(send_errand(&errand, seat->timeout));
    *seat = errand.seat;
    return CLIQ_OK;
}

static cliq_status find_seat(struct cq_seat *seat) {
    static struct cq_kept_seat kept;
    return cq_seat_once(&kept, exchange, seat);
}

static cliq_status abort_job(struct errand *errand) {
    return check(pmix.Abort(cq_job_exit_status(errand->code), errand->message, NULL, 0), "Abort");
}

static cliq_status end_job(const struct cq_ending *ending) {
    static struct errand errand = {abort_job};
    static atomic_bool was_sent;
    if (atomic_exchange(&was_sent, true))
        return CLIQ_OK;
    errand.code = ending->code;
    snprintf(errand.message, sizeof errand.message, "%s", ending->message);
    const cliq_status status = send_errand(&errand, CQ_LAUNCHER_PATIENCE);
    return status == CLIQ_ERR_TIMEOUT ? CQ_FAIL(status, "the launcher (PMIx) did not answer") : status;
}

const struct cq_launcher cq_pmix = {
    "PMIX_NAMESPACE", {"OMPI_COMM_WORLD_LOCAL_RANK", "PMIX_RANK"}, applies, find_seat, end_job};
