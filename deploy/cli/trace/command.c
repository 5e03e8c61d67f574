/* gradsum trace: merges the ranks' traces, and says which rank was late. */
#include <glob.h>
#include <inttypes.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "common/base/cli.h"
#include "deploy/cli/commands.h"
#include "deploy/cli/trace/merge.h"
#include "worker/lib/observe/timeline.h"

/* A word is a rank's file or folder, or a folder with one for each rank. */
static enum status find_files(char **words, glob_t *files, struct error *error)
{
    for (int append = 0; *words; words++, append = GLOB_APPEND) {
        char pattern[2 * PATH_MAX + 32], *end = pattern;
        struct stat entry;
        if (stat(*words, &entry) != 0)
            return FAIL_ERRNO(error, "cannot read %.500s", *words);
        for (const char *letter = *words; *letter; *end++ = *letter++) {
            if (strchr("*?[{\\", *letter))
                *end++ = '\\';
        }
        snprintf(end, 32, "%s", S_ISDIR(entry.st_mode) ? "{,/[0-9]*}/" TIMELINE_FILE : "");
        if (glob(pattern, GLOB_BRACE | append, NULL, files) != 0)
            return FAIL(error, STATUS_ARGUMENT,
                        "%.500s holds no RANK/%s; did the job run with BYTEPS_TRACE_ON=1?", *words,
                        TIMELINE_FILE);
    }
    return STATUS_OK;
}

static int compare_ranks(const void *one, const void *other)
{
    return ((const struct source *)one)->rank - ((const struct source *)other)->rank;
}

static enum status read_sources(const glob_t *files, struct source *sources, struct error *error)
{
    for (size_t i = 0; i < files->gl_pathc; i++) {
        sources[i].path = files->gl_pathv[i];
        TRY(source_read_header(&sources[i], error));
        if (strcmp(sources[i].job, sources[0].job) != 0)
            return FAIL(error, STATUS_ARGUMENT,
                        "%s and %s are from different jobs; has an earlier run left one of them?",
                        sources[0].path, sources[i].path);
    }
    qsort(sources, files->gl_pathc, sizeof *sources, compare_ranks);
    for (size_t i = 1; i < files->gl_pathc; i++) {
        if (sources[i].rank == sources[i - 1].rank)
            return FAIL(error, STATUS_ARGUMENT, "%s and %s are both of rank %d",
                        sources[i - 1].path, sources[i].path, sources[i].rank);
    }
    if (files->gl_pathc < (size_t)sources[0].rank_count)
        log_warning("these are only %zu of the job's %d ranks; a missing one may have been later",
                    files->gl_pathc, sources[0].rank_count);
    return STATUS_OK;
}

static json_int_t largest_clock_error(const struct merge *merge)
{
    json_int_t largest = 0;
    for (size_t i = 0; i < merge->source_count; i++) {
        const struct source *source = &merge->sources[i];
        if (source->clock_error < 0)
            log_warning("rank %d ended before its clock had been compared", source->rank);
        largest = source->clock_error > largest ? source->clock_error : largest;
    }
    return largest;
}

/* An ordinary file appears whole, or not at all. Anything else, such as /dev/null, a pipe or a
 * link, must not be replaced, and so gets no draft. */
static enum status write_output(struct merge *merge, const char *path, struct error *error)
{
    struct stat entry;
    bool has_draft = lstat(path, &entry) != 0 || S_ISREG(entry.st_mode);
    char written[PATH_MAX + 8];
    snprintf(written, sizeof written, "%s%s", path, has_draft ? ".part" : "");
    FILE *file = fopen(written, "we");
    if (!file)
        return FAIL_ERRNO(error, "cannot write %s", path);
    enum status status = merge_write(merge, file, error);
    bool has_failed = ferror(file);
    has_failed |= fclose(file) != 0;
    if (status == STATUS_OK && (has_failed || (has_draft && rename(written, path) != 0)))
        status = FAIL_ERRNO(error, "cannot write %s", path);
    if (status != STATUS_OK && has_draft)
        remove(written);
    return status;
}

static void print_findings(const struct merge *merge, const char *path)
{
    printf("%s: %zu ranks, %" PRIu64 " operations, clocks aligned to within %.3f ms\n", path,
           merge->source_count, merge->operation_count, (double)merge->clock_error / 1e3);
    size_t worst = 0;
    for (size_t i = 0; i < merge->source_count; i++) {
        const struct lateness *lateness = &merge->lateness[i];
        if (lateness->count > 0)
            printf("  rank %d was last for %" PRIu64 ", by %.3f ms on average\n",
                   merge->sources[i].rank, lateness->count,
                   lateness->microseconds / 1e3 / (double)lateness->count);
        worst = lateness->microseconds > merge->lateness[worst].microseconds ? i : worst;
    }
    if (merge->lateness[worst].count > 0)
        printf("The others waited longest for rank %d.\n", merge->sources[worst].rank);
}

static enum status merge_files(const glob_t *files, const char *output, struct error *error)
{
    struct source *sources = calloc(files->gl_pathc, sizeof *sources);
    struct merge merge = {sources, files->gl_pathc,
                          .lateness = calloc(files->gl_pathc, sizeof *merge.lateness)};
    enum status status = sources && merge.lateness ? read_sources(files, sources, error)
                                                   : FAIL_MEMORY(error, "the traces");
    if (status == STATUS_OK) {
        merge.clock_error = largest_clock_error(&merge);
        status = write_output(&merge, output, error);
    }
    if (status == STATUS_OK)
        print_findings(&merge, output);
    free(merge.lateness);
    free(sources);
    return status;
}

int trace_main(int argc, char **argv)
{
    const char *output = "merged.json";
    const struct cli_option options[] = {
        {"output", CLI_TEXT, &output, "FILE", .help = "Where to write (default merged.json)"},
        {0},
    };
    const struct cli_command command = {
        .name = "gradsum trace",
        .usage = "[--output FILE] (FOLDER | FILE)...",
        .summary = "Merges the traces that a job wrote with BYTEPS_TRACE_ON=1 into one, for\n"
                   "Perfetto. It marks where a rank waited for another, and says who was late.",
        .example = "gradsum trace --output merged.json trace",
        .options = options,
        .takes_words = true,
    };
    char **words = argv + cli_parse(&command, argc, argv);
    if (!words[0])
        cli_refuse(&command, "give the job's BYTEPS_TRACE_DIR, or its ranks' files");
    for (char **word = words + 1; *word; word++) {
        if (starts_with(*word, "--"))
            cli_refuse(&command, "give %.40s before the folders and files", *word);
    }
    glob_t files = {0};
    struct error error;
    enum status status = find_files(words, &files, &error);
    if (status == STATUS_OK)
        status = merge_files(&files, output, &error);
    if (status != STATUS_OK)
        log_error("%s", error.message);
    globfree(&files);
    return status != STATUS_OK;
}
