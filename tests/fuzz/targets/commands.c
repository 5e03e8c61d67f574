/* What the gradsum command reads. The first byte says which of the readers below follows. */
#include "tests/fuzz/targets/commands/commands.h"

#include <jansson.h>
#include <setjmp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "deploy/cli/commands.h"
#include "deploy/cli/plan/plan.h"

enum {
    MOST_WORDS = 32,
    MOST_RANKS = 3,
    MOST_PREDICTED_SERVERS = 2,
};

static jmp_buf *way_out;
static int exit_status;

WRAP(void, exit)(int status)
{
    exit_status = status;
    if (way_out)
        longjmp(*way_out, 1);
    __real_exit(status);
}

int run_command(int (*command)(int argc, char **argv), int argc, char **argv)
{
    jmp_buf exited;
    way_out = &exited;
    if (setjmp(exited) == 0)
        exit_status = command(argc, argv);
    way_out = NULL;
    return exit_status;
}

static FILE *real_stdout;
static char *captured;
static size_t captured_size;

void capture_stdout(void)
{
    real_stdout = stdout;
    stdout = open_memstream(&captured, &captured_size);
    REQUIRE(stdout);
}

char *release_stdout(void)
{
    REQUIRE(fclose(stdout) == 0);
    stdout = real_stdout;
    return captured;
}

/* A prediction for each of 4096 servers would take seconds, and parses nothing. */
WRAP(double, predict_gradsum)(const struct scenario *scenario, const struct cluster *cluster)
{
    static double latest;
    if (cluster->server_count <= MOST_PREDICTED_SERVERS)
        latest = __real_predict_gradsum(scenario, cluster);
    return latest;
}

/* The command line of `gradsum plan`, a word to a line. It has the bench's options for models. */
static bool read_command_line(struct input input)
{
    char *text = copy_of(input), *rest = text, *words[MOST_WORDS + 1] = {"plan"};
    int count = 1;
    while (count < MOST_WORDS && rest)
        words[count++] = strsep(&rest, "\n");
    capture_stdout();
    int status = run_command(plan_main, count, words);
    char *output = release_stdout();
    REQUIRE(status == 0 ? output[0] != '\0' : status == 2 && output[0] == '\0');
    if (output[0] == '{') {
        json_t *plan = json_loads(output, 0, NULL);
        REQUIRE(json_real_value(json_object_get(plan, "predicted_s")) > 0);
        json_decref(plan);
    }
    free(output);
    free(text);
    return status == 0;
}

/* A part for each rank's file. */
static bool merge_traces(struct input input)
{
    char *words[MOST_RANKS + 4] = {"trace", "--output"};
    int count = 3;
    REQUIRE(asprintf(&words[2], "%s/merged.json", scratch_folder()) > 0);
    for (char name[] = "0"; name[0] < '0' + MOST_RANKS && input.size > 0; name[0]++)
        words[count++] = strdup(scratch_write(name, take_part(&input)));
    capture_stdout();
    int status = run_command(trace_main, count, words);
    char *findings = release_stdout();
    REQUIRE(!strstr(findings, "by -"));
    free(findings);

    /* The output appears whole, or not at all. */
    json_t *merged = json_load_file(words[2], 0, NULL);
    REQUIRE(status == 0 ? json_is_array(json_object_get(merged, "traceEvents"))
                        : access(words[2], F_OK) != 0);
    json_decref(merged);
    while (count > 2)
        free(words[--count]);
    return status == 0;
}

bool fuzz(struct input input)
{
    static bool (*const readers[])(struct input) = {read_command_line, merge_traces, read_overviews,
                                                    read_refusal,      read_record,  read_address,
                                                    read_request,      relay_output};
    log_configure(LOG_FATAL, false);
    return readers[(uint8_t)(take_byte(&input) - '0') % COUNT_OF(readers)](input);
}
