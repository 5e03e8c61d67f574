#include "worker/lib/observe/trace.h"

#include <inttypes.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/base/files.h"
#include "worker/lib/intake/intake.h"
#include "worker/lib/observe/timeline.h"

enum {
    MAX_RECORDS = 1 << 17
};

struct trace {
    const struct settings *settings;
    const struct member *member;
    char folder[PATH_MAX], path[PATH_MAX];

    uint64_t latest_use; /* of any name */
    uint64_t open_count; /* traced requests that are unfinished */
    bool is_past_last_step;

    struct timeline timeline; /* the writer's, once it is complete */
    bool is_complete;
    bool has_writer;
    pthread_t writer;
};

static struct clock_offset offset_now(const struct trace *trace)
{
    if (trace->member->control)
        return control_clock_offset(trace->member->control);
    return (struct clock_offset){.measured_at = clock_now()};
}

static void *write_file(void *argument)
{
    const struct trace *trace = argument;
    struct error error;
    if (timeline_write(&trace->timeline, trace->folder, &error) == STATUS_OK)
        log_info("wrote the trace %s", trace->path);
    else
        log_warning("%s", error.message);
    return NULL;
}

static void complete(struct trace *trace)
{
    struct error ignored;
    trace->is_complete = true;
    trace->timeline.offsets[1] = offset_now(trace);
    trace->has_writer =
        thread_start(&trace->writer, "gradsum-trace", write_file, trace, &ignored) == STATUS_OK;
    if (!trace->has_writer)
        write_file(trace);
}

static void await_writer(struct trace *trace)
{
    if (trace->has_writer)
        pthread_join(trace->writer, NULL);
    trace->has_writer = false;
}

/* The collectives before the first name were no steps after all, but such as a model's broadcast.
 */
static void start_over(struct trace *trace)
{
    await_writer(trace);
    trace->timeline.count = 0;
    trace->is_complete = trace->is_past_last_step = false;
}

static uint64_t step_of(struct trace *trace, const struct request *request)
{
    if (!request->name)
        return trace->latest_use ? trace->latest_use : request->sequence + 1;
    if (trace->latest_use == 0)
        start_over(trace);
    trace->latest_use = max_u64(trace->latest_use, request->name->uses);
    return request->name->uses;
}

static void complete_if_due(struct trace *trace)
{
    if (!trace->is_complete && trace->is_past_last_step && trace->open_count == 0)
        complete(trace);
}

void trace_note_ready(struct trace *trace, struct request *request)
{
    uint64_t step = step_of(trace, request);
    if (step > (uint64_t)trace->settings->trace_last_step) {
        trace->is_past_last_step = true;
        complete_if_due(trace);
    } else if (step >= (uint64_t)trace->settings->trace_first_step && !trace->is_complete) {
        if (trace->timeline.count == 0)
            trace->timeline.offsets[0] = offset_now(trace);
        request->traced_step = step;
        request->times.ready = clock_now();
        trace->open_count++;
    }
}

static void keep(struct trace *trace, const struct request *request, struct record record)
{
    if (trace->is_complete)
        return;
    record.name = request->name ? request->name->text : NULL;
    record.description = request->description;
    record.ordinal = request->name ? request->traced_step : request->sequence + 1;
    record.step = request->traced_step;
    trace->timeline.records[trace->timeline.count++] = record;
    if (trace->timeline.count < MAX_RECORDS)
        return;
    log_warning("the trace %s ends in step %" PRIu64 ", as it has reached its %d records",
                trace->path, record.step, MAX_RECORDS);
    complete(trace);
}

void trace_note_partition(struct trace *trace, const struct partition_state *state)
{
    struct request *request = state->request;
    if (request->times.started == 0)
        request->times.started = state->times.started[PHASE_ENTER];
    keep(trace, request, (struct record){.is_partition = true, .partition = state->times});
    if (!state->partition.is_last)
        return;
    request->times.finished = clock_now();
    keep(trace, request, (struct record){.operation = request->times});
    trace->open_count--;
    complete_if_due(trace);
}

/* The path is absolute, since the program may change its folder. */
static enum status prepare_path(struct trace *trace, const struct group_info *group,
                                struct error *error)
{
    const char *folder = trace->settings->trace_folder;
    char wanted[PATH_MAX];
    char subfolder[sizeof group->name + 16] = "";
    if (group->name[0])
        snprintf(subfolder, sizeof subfolder, "group-%.240s", group->name);
    else if (!group_is_job(group))
        snprintf(subfolder, sizeof subfolder, "group-%u", group->id);
    for (char *slash; (slash = strchr(subfolder, '/'));)
        *slash = '_';
    snprintf(wanted, sizeof wanted, "%s/%s/%u", folder, subfolder, group->roster->self);
    if (folder_make(wanted, error) != STATUS_OK || access(wanted, W_OK) != 0 ||
        !realpath(wanted, trace->folder))
        return FAIL_ERRNO(error, "cannot write a trace in %.500s (BYTEPS_TRACE_DIR)", folder);
    TRY(path_join(trace->path, trace->folder, TIMELINE_FILE, error));
    unlink(trace->path); /* if this run is killed, an earlier one's must not pass for its trace */
    return STATUS_OK;
}

enum status trace_open(const struct group_info *group, struct trace **created, struct error *error)
{
    struct trace *trace = *created = calloc(1, sizeof *trace);
    if (!trace)
        return FAIL_MEMORY(error, "the trace");
    const struct member *member = group->runtime->member;
    trace->settings = member->settings;
    trace->member = member;
    trace->timeline.roster = group->roster;
    TRY(prepare_path(trace, group, error));
    trace->timeline.records = calloc(MAX_RECORDS, sizeof *trace->timeline.records);
    return trace->timeline.records ? STATUS_OK : FAIL_MEMORY(error, "the trace");
}

void trace_close(struct trace *trace)
{
    if (!trace)
        return;
    if (trace->timeline.records && !trace->is_complete) {
        if (trace->timeline.count == 0)
            log_warning("the trace %s is empty: no operation of step %d "
                        "(BYTEPS_TRACE_START_STEP) has finished",
                        trace->path, trace->settings->trace_first_step);
        complete(trace);
    }
    await_writer(trace);
    free(trace->timeline.records);
    free(trace);
}
