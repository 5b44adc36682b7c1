#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/parse.h"
#include "base/settings.h"
#include "inspect/inspect.h"

static const char usage_text[] =
    "usage: cliq run -n N [OPTION]... PROGRAM [ARG]...   start N ranks on this host; --nccl for NCCL's "
    "users\n"
    "       cliq bench [OPTION]...                       measure collectives\n"
    "       cliq status [--json] [PID]...                show what this user's ranks are waiting for\n"
    "       cliq doctor                                  show what this host offers, and what cliq would "
    "use\n"
    "       cliq settings                                list the CLIQ_* variables\n"
    "       cliq --version\n"
    "Each command explains itself with --help.\n";

static const char *command_name = "";

static void vcomplain(const char *format, va_list arguments) {
    char text[1024];
    vsnprintf(text, sizeof text, format, arguments);
    fprintf(stderr, "cliq%s%s: %s\n", *command_name ? " " : "", command_name, text);
}

void complain(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vcomplain(format, arguments);
    va_end(arguments);
}

void quit(int status, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vcomplain(format, arguments);
    va_end(arguments);
    exit(status);
}

int next_option(int argc, char **argv, const char *letters, const struct option *options, const char *usage) {
    const int at = optind;
    const int option = getopt_long(argc, argv, cq_phrase("+:h%s", letters).text, options, NULL);
    if (option == 'h' || (option == '?' && strcmp(argv[at], "--help") == 0)) {
        fputs(usage, stdout);
        exit(EXIT_SUCCESS);
    }
    if (option == '?' || option == ':')
        quit(EXIT_USAGE, "%s %s; see `cliq %s --help`", argv[at],
             option == ':' ? "needs a value" : "is not an option", command_name);
    return option;
}

int number_option(const char *name, const char *text, int least, int most) {
    uint64_t number;
    if (!cq_parse_number(text, &number) || number < (uint64_t)least || number > (uint64_t)most)
        quit(EXIT_USAGE, "%s is \"%s\"; it must be a whole number from %d to %d", name, text, least, most);
    return (int)number;
}

uint64_t span_option(const char *name, const char *text) {
    uint64_t span;
    if (!cq_parse_span(text, &span) || span > UINT64_MAX / 2)
        quit(EXIT_USAGE, "%s is \"%s\"; it must be a time such as 5, 5s or 250ms", name, text);
    return span;
}

const char *shown_setting(enum cq_setting setting) {
    return setting == CQ_SET_JOB || setting == CQ_SET_TOKEN ? "(secret)" : cq_setting_text(setting);
}

static int settings_command(int argc, char **argv) {
    next_option(argc, argv, "", &(struct option){0},
                "usage: cliq settings\nLists and checks the CLIQ_* variables.\n");
    if (optind < argc)
        quit(EXIT_USAGE, "takes no argument, but got \"%s\"", argv[optind]);
    for (int i = 0; i < CQ_SETTING_COUNT; i++) {
        const struct cq_setting_rule *rule = &cq_setting_rules[i];
        const char *text = cq_setting_text((enum cq_setting)i);
        if (text)
            printf("%s=%s\n", rule->name, shown_setting((enum cq_setting)i));
        else
            printf("%s is unset%s%s\n", rule->name, rule->fallback ? ": " : "",
                   rule->fallback ? rule->fallback : "");
        printf("    %s%s%s\n", rule->help, rule->choices ? ": " : "", rule->choices ? rule->choices : "");
    }
    if (cq_settings_read(&(struct cq_settings){0}) != CLIQ_OK)
        quit(EXIT_FAILURE, "%s", cq_error());
    return EXIT_SUCCESS;
}

int main(int argc, char **argv) {
    static const struct {
        const char *name;
        int (*run)(int argc, char **argv);
    } commands[] = {{"run", run_command},
                    {"bench", bench_command},
                    {"status", status_command},
                    {"doctor", doctor_command},
                    {"settings", settings_command}};

    const char *word = argc > 1 ? argv[1] : "";
    for (size_t i = 0; i < CQ_COUNT_OF(commands); i++) {
        if (strcmp(word, commands[i].name) == 0) {
            command_name = word;
            return commands[i].run(argc - 1, argv + 1);
        }
    }
    if (strcmp(word, "--version") == 0) {
        printf("cliq %s\n", cliq_version());
        return EXIT_SUCCESS;
    }
    if (cq_parse_choice(word, "--help,-h,help", &(uint64_t){0})) {
        fputs(usage_text, stdout);
        return EXIT_SUCCESS;
    }
    if (argc > 1)
        complain("\"%s\" is not a command", word);
    fputs(usage_text, stderr);
    return EXIT_USAGE;
}
