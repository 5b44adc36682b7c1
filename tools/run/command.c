#include "command.h"

#include "run/drop_in.h"
#include "run/launch.h"

static const char usage[] =
    "usage: cliq run -n N [OPTION]... PROGRAM [ARG]...\n"
    "Starts N ranks of PROGRAM on this host. Rank 0 gets standard input.\n"
    "\n"
    "  -n, --ranks N    the number of ranks, 1 to 64\n"
    "  --prefix         start each line of output with its rank\n"
    "  --keep-going     let the other ranks run on after one has failed\n"
    "  --grace TIME     how long ranks get to end by themselves, after a failure or a signal (default 5s)\n"
    "  --no-bind        do not give each rank cores of its own\n"
    "  --nccl           preload cliq's libnccl.so.2, and set RANK, WORLD_SIZE and the like for PyTorch\n"
    "\n"
    "The exit status is that of the rank that failed first, or 128 + the signal that killed it.\n"
    "If a rank aborts the job, it is that rank's code.\n";

int run_command(int argc, char **argv) {
    static const struct option options[] = {{"ranks", required_argument, NULL, 'n'},
                                            {"prefix", no_argument, NULL, 'p'},
                                            {"keep-going", no_argument, NULL, 'k'},
                                            {"grace", required_argument, NULL, 'g'},
                                            {"no-bind", no_argument, NULL, 'b'},
                                            {"nccl", no_argument, NULL, 'c'},
                                            {0}};
    struct plan plan = {.bind = true, .grace = DEFAULT_GRACE};
    for (int option; (option = next_option(argc, argv, "n:", options, usage)) != -1;) {
        switch (option) {
        case 'n': plan.ranks = number_option("-n", optarg, 1, CQ_MAX_RANKS); break;
        case 'p': plan.prefix = true; break;
        case 'k': plan.keep_going = true; break;
        case 'g': plan.grace = span_option("--grace", optarg); break;
        case 'c': plan.has_torch_variables = true; break;
        default: plan.bind = false; break;
        }
    }
    if (plan.ranks == 0)
        quit(EXIT_USAGE, "give the number of ranks, as in `cliq run -n 2 PROGRAM`");
    if (optind == argc)
        quit(EXIT_USAGE, "name the program to run, as in `cliq run -n %d PROGRAM`", plan.ranks);
    if (plan.has_torch_variables) {
        preload_drop_in();
        set_torch_store();
    }
    plan.program = argv[optind];
    plan.arguments = argv + optind;
    return launch(&plan);
}
