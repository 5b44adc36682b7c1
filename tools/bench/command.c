#include <dlfcn.h>
#include <inttypes.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

#include "base/error.h"
#include "base/parse.h"
#include "bench/bench.h"
#include "run/launch.h"

static const char usage[] =
    "usage: cliq bench [OPTION]...\n"
    "Times collectives over a range of sizes, and checks every result.\n"
    "\n"
    "  -n, --ranks N         the number of ranks to start (default 2)\n"
    "  --sizes LIST          bytes in a message, or in each rank's block of one, such as 8,1K,4M\n"
    "  --collectives LIST    allreduce (default), reduce, reduce_scatter, broadcast, allgather, allgatherv,\n"
    "                        gather, scatter, alltoall, alltoallv, pingpong, barrier, or all\n"
    "  --type TYPE           f32 (default), f16, bf16, f64, f8e4m3, f8e5m2, i8, u8, i32, u32, i64 or u64\n"
    "  --op OP               sum (default), prod, min, max or avg\n"
    "  --on WHERE            host, gpu, or all (default: the host, and a GPU if there is one)\n"
    "  --rounds N            turns that each contender gets at each size (default 9)\n"
    "  --late MICROSECONDS   on the host, the last rank comes this late; times count from its arrival\n"
    "  --json                print JSON instead of tables\n"
    "  --join                be one rank of a job that a launcher has started\n"
    "  --peer PLUGIN         also time another library; `make bench` builds these\n";

enum where { ALL, HOST, GPU };

struct request {
    struct bench bench;
    int ranks;
    uint64_t where;
    bool joins;
    uint64_t started_at;
    const char *peer_path;
};

void must(cliq_status status) {
    if (status != CLIQ_OK)
        quit(EXIT_FAILURE, "%s", cliq_last_error());
}

void *allocate(size_t bytes) {
    void *memory = aligned_alloc(4 * CQ_KIB, cq_round_up(bytes, 4 * CQ_KIB));
    if (!memory)
        quit(EXIT_FAILURE, "cannot allocate %zu bytes", bytes);
    return memset(memory, 0, bytes);
}

ptrdiff_t distance_to_other(const cliq_win *win, const cliq_comm *comm) {
    const char *other = cliq_size(comm) == 2 ? cliq_win_ptr(win, 1 - cliq_rank(comm)) : NULL;
    return other ? other - (const char *)cliq_win_ptr(win, cliq_rank(comm)) : 0;
}

static void read_sizes(struct bench *bench, const char *list) {
    for (bench->size_count = 0;; list += strcspn(list, ",") + 1) {
        const struct cq_phrase item = cq_phrase("%.*s", (int)strcspn(list, ","), list);
        uint64_t bytes;
        if (!cq_parse_bytes(item.text, &bytes) || bytes == 0 || bytes > (uint64_t)1 << 40)
            quit(EXIT_USAGE, "--sizes has \"%s\"; it must be a list of sizes such as 8,1K,4M", item.text);
        if (bench->size_count == MOST_SIZES)
            quit(EXIT_USAGE, "--sizes takes at most %d sizes", MOST_SIZES);
        bench->sizes[bench->size_count++] = bytes;
        if (!strchr(list, ','))
            return;
    }
}

static cliq_type read_type(const char *text) {
    for (cliq_type type = CLIQ_BYTE; cliq_type_name(type); type++) {
        if (strcasecmp(text, cliq_type_name(type)) == 0 && can_check(type, CLIQ_SUM))
            return type;
    }
    quit(EXIT_USAGE, "--type is \"%s\"; see `cliq bench --help` for the types", text);
}

static cliq_op read_op(const char *text) {
    for (cliq_op op = CLIQ_SUM; cliq_op_name(op); op++) {
        if (strcasecmp(text, cliq_op_name(op)) == 0 && can_check(CLIQ_F32, op))
            return op;
    }
    quit(EXIT_USAGE, "--op is \"%s\"; it must be sum, prod, min, max or avg", text);
}

static void read_option(struct request *request, int option) {
    struct bench *bench = &request->bench;
    switch (option) {
    case 'n': request->ranks = number_option("-n", optarg, 1, CQ_MAX_RANKS); break;
    case 's': read_sizes(bench, optarg); break;
    case 'c':
        if (strcasecmp(optarg, "all") == 0)
            bench->collectives = UINT64_MAX;
        else if (!cq_parse_choices(optarg, collective_names, &bench->collectives))
            quit(EXIT_USAGE, "--collectives is \"%s\"; it must be all, or a list from %s", optarg,
                 collective_names);
        break;
    case 't': bench->type = read_type(optarg); break;
    case 'o': bench->op = read_op(optarg); break;
    case 'w':
        if (!cq_parse_choice(optarg, "all,host,gpu", &request->where))
            quit(EXIT_USAGE, "--on is \"%s\"; it must be host, gpu or all", optarg);
        break;
    case 'r': bench->rounds = number_option("--rounds", optarg, 1, MOST_ROUNDS); break;
    case 'l': bench->lateness = (uint64_t)number_option("--late", optarg, 0, 1000000) * CQ_MICROSECOND; break;
    case 'j': bench->json = true; break;
    case 'p': request->peer_path = optarg; break;
    case 'S': cq_parse_number(optarg, &request->started_at); /* fall through */
    default: request->joins = true; break;
    }
}

static void read_request(struct request *request, int argc, char **argv) {
    static const struct option options[] = {{"ranks", required_argument, NULL, 'n'},
                                            {"sizes", required_argument, NULL, 's'},
                                            {"collectives", required_argument, NULL, 'c'},
                                            {"type", required_argument, NULL, 't'},
                                            {"op", required_argument, NULL, 'o'},
                                            {"on", required_argument, NULL, 'w'},
                                            {"rounds", required_argument, NULL, 'r'},
                                            {"late", required_argument, NULL, 'l'},
                                            {"json", no_argument, NULL, 'j'},
                                            {"join", no_argument, NULL, 'J'},
                                            {"peer", required_argument, NULL, 'p'},
                                            {"started-at", required_argument, NULL, 'S'},
                                            {0}};
    *request = (struct request){
        .bench = {.collectives = 1U << BENCH_ALLREDUCE, .type = CLIQ_F32, .op = CLIQ_SUM, .rounds = 9}};
    for (int option; (option = next_option(argc, argv, "n:", options, usage)) != -1;)
        read_option(request, option);
    if (optind < argc)
        quit(EXIT_USAGE, "\"%s\" is not an option; see `cliq bench --help`", argv[optind]);
    request->joins |= request->ranks == 0 && getenv("CLIQ_JOB");

    const struct bench *bench = &request->bench;
    for (int i = 0; i < bench->size_count; i++) {
        if (bench->sizes[i] % cliq_type_size(bench->type))
            quit(EXIT_USAGE, "--sizes has %zu, which is not a whole number of %s elements", bench->sizes[i],
                 cliq_type_name(bench->type));
    }
}

static int start_ranks(int ranks, int argc, char **argv) {
    struct cq_phrase started_at = cq_phrase("--started-at=%" PRIu64, cq_now());
    char **arguments = allocate(((size_t)argc + 3) * sizeof *arguments);
    arguments[0] = "cliq";
    arguments[1] = argv[0];
    arguments[2] = started_at.text;
    memcpy(arguments + 3, argv + 1, (size_t)argc * sizeof *argv);
    const int status = launch(&(struct plan){.ranks = ranks,
                                             .bind = true,
                                             .grace = DEFAULT_GRACE,
                                             .program = "/proc/self/exe",
                                             .arguments = arguments});
    free(arguments);
    return status;
}

/* NULL if it cannot be loaded; dlerror() says why. */
static const void *load_plugin(const char *path, const char *symbol) {
    void *plugin = dlopen(path, RTLD_NOW | RTLD_GLOBAL); /* an MPI's own plugins need its symbols */
    return plugin ? dlsym(plugin, symbol) : NULL;
}

static const struct bench_gpu *find_gpu(cliq_comm *comm, const char **why_not) {
    char path[PATH_MAX + 32] = "";
    char *name = readlink("/proc/self/exe", path, PATH_MAX) > 0 ? strrchr(path, '/') : NULL;
    if (name)
        snprintf(name, 32, "/../lib/cliq/bench-cuda.so");
    const struct bench_gpu *gpu = name ? load_plugin(path, "bench_gpu") : NULL;
    *why_not = gpu ? "no GPU was found" : "cliq was built without CUDA";
    int32_t all_have_one = gpu && gpu->count() > 0;
    must(cliq_allreduce(comm, &all_have_one, &all_have_one, 1, CLIQ_I32, CLIQ_MIN, CLIQ_NOW));
    return all_have_one ? gpu : NULL;
}

static void join(struct bench *bench) {
    if (!bench->peer || !bench->peer->join) {
        must(cliq_init(NULL, &bench->comm));
        return;
    }
    cliq_id id;
    int rank;
    int size;
    must(cliq_id_create(NULL, &id));
    bench->peer->join(&id, &rank, &size);
    must(cliq_comm_create(&id, rank, size, NULL, &bench->comm));
}

/* The window lasts as long as the communicator. */
static void settle_peer(const struct bench *bench) {
    cliq_win *win;
    if (cliq_size(bench->comm) != 2)
        quit(EXIT_USAGE, "--peer: %s runs between two ranks", bench->peer->name());
    must(cliq_win_create(bench->comm, BENCH_SHARED_BYTES, CLIQ_HOST, NULL, &win));
    if (!distance_to_other(win, bench->comm))
        quit(EXIT_USAGE, "--peer: %s needs ranks that share memory", bench->peer->name());
    bench->peer->settle(cliq_rank(bench->comm), cliq_win_ptr(win, 0));
}

static void run_rank(struct request *request) {
    struct bench *bench = &request->bench;
    if (request->peer_path && !(bench->peer = load_plugin(request->peer_path, "bench_peer")))
        quit(EXIT_USAGE, "--peer: %s", dlerror());
    join(bench);
    const bool reports = cliq_rank(bench->comm) == 0;
    must(cliq_allreduce(bench->comm, &(float){1}, &(float){0}, 1, CLIQ_F32, CLIQ_SUM, CLIQ_NOW));
    if (reports)
        report_begin(
            bench, request->started_at && !bench->peer ? (double)(cq_now() - request->started_at) / 1e6 : 0);

    if (bench->peer && bench->peer->settle)
        settle_peer(bench);
    if (request->where != GPU && !(bench->peer && bench->peer->attach))
        bench_host(bench);
    const char *why_no_gpu = NULL;
    const struct bench_gpu *gpu = NULL;
    if (request->where != HOST && !(bench->collectives >> BENCH_ALLREDUCE & 1))
        why_no_gpu = "only all-reduce is timed there";
    else if (request->where != HOST)
        gpu = find_gpu(bench->comm, &why_no_gpu);
    if (request->where == GPU && !gpu)
        quit(EXIT_FAILURE, "--on gpu: %s", why_no_gpu);
    if (gpu)
        bench_device(bench, gpu);
    if (reports)
        report_end(bench, gpu ? gpu->select(0) : NULL, why_no_gpu);
    if (bench->peer && bench->peer->leave)
        bench->peer->leave();
    must(cliq_comm_free(bench->comm));
}

int bench_command(int argc, char **argv) {
    static struct request request;
    read_request(&request, argc, argv);
    if (!request.joins)
        return start_ranks(request.ranks ? request.ranks : 2, argc, argv);
    run_rank(&request);
    return EXIT_SUCCESS;
}
