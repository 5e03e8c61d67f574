#include "worker/lib/observe/timeline.h"

#include <inttypes.h>
#include <math.h>
#include <search.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/base/files.h"
#include "common/base/printable.h"
#include "common/control/describe.h"
#include "proto/quotas.h"

/* Slices of one row must nest, so those that overlap take further rows. A row is a thread to the
 * viewer. */
struct row {
    uint32_t id;
    int64_t free_from;
    struct row *next;
};

/* The rows of one tensor, or of all collectives. */
struct group {
    const char *name;
    uint32_t number;
    struct row *rows[2]; /* for operations, and for partitions */
};

struct quoted {
    char text[2 * MAX_NAME_BYTES + 3];
};

struct pen {
    FILE *file;
    const struct timeline *timeline;
    struct clock_offset first, last;
    void *groups; /* a tsearch() tree */
    uint32_t group_count, row_count;

    /* Of the record that is being written. */
    const struct record *record;
    struct quoted tensor;
    uint32_t row;
};

static struct quoted quote(const char *text)
{
    char plain[MAX_NAME_BYTES + 1];
    snprintf(plain, sizeof plain, "%s", text);
    make_printable(plain);
    struct quoted quoted = {"\""};
    char *end = quoted.text + 1;
    for (const char *letter = plain; *letter; letter++) {
        if (*letter == '"' || *letter == '\\')
            *end++ = '\\';
        *end++ = *letter;
    }
    *end = '"';
    return quoted;
}

/* Between the two measurements, the clocks are taken to drift evenly. */
static int64_t microseconds(const struct pen *pen, double time)
{
    double span = pen->last.measured_at - pen->first.measured_at;
    double part = span > 0 ? fmin(fmax((time - pen->first.measured_at) / span, 0), 1) : 1;
    return llround(1e6 * (time + (1 - part) * pen->first.seconds + part * pen->last.seconds));
}

static int compare_groups(const void *one, const void *other)
{
    uintptr_t a = (uintptr_t)((const struct group *)one)->name;
    uintptr_t b = (uintptr_t)((const struct group *)other)->name;
    return (a > b) - (a < b);
}

static void free_group(void *item)
{
    struct group *group = item;
    for (size_t i = 0; i < COUNT_OF(group->rows); i++) {
        for (struct row *row = group->rows[i], *next; row; row = next) {
            next = row->next;
            free(row);
        }
    }
    free(group);
}

static struct group *find_group(struct pen *pen)
{
    struct group wanted = {pen->record->name, .number = pen->group_count};
    struct group **found = tfind(&wanted, &pen->groups, compare_groups);
    if (found)
        return *found;
    struct group *group = malloc(sizeof *group);
    if (group)
        *group = wanted;
    if (!group || !tsearch(group, &pen->groups, compare_groups)) {
        free(group);
        return NULL;
    }
    pen->group_count++;
    return group;
}

static void name_row(const struct pen *pen, const struct group *group, uint32_t id)
{
    uint32_t rank = pen->timeline->roster->self;
    bool is_partition = pen->record->is_partition;
    struct quoted title = quote(group->name ? group->name : "collectives");
    fprintf(pen->file,
            ",\n{\"ph\":\"M\",\"pid\":%u,\"tid\":%u,\"name\":\"thread_name\","
            "\"args\":{\"name\":%.*s%s\"}}"
            ",\n{\"ph\":\"M\",\"pid\":%u,\"tid\":%u,\"name\":\"thread_sort_index\","
            "\"args\":{\"sort_index\":%u}}",
            rank + 1, id, (int)strlen(title.text) - 1, title.text,
            is_partition ? " (partitions)" : "", rank + 1, id, 2 * group->number + is_partition);
}

/* False if memory has run out. */
static bool take_row(struct pen *pen, double from, double to)
{
    struct group *group = find_group(pen);
    if (!group)
        return false;
    struct row **link = &group->rows[pen->record->is_partition];
    for (int64_t start = microseconds(pen, from); *link && (*link)->free_from > start;)
        link = &(*link)->next;
    if (!*link) {
        if (!(*link = calloc(1, sizeof **link)))
            return false;
        /* As in Linux, no two threads or processes of the job have the same id. */
        const struct roster *roster = pen->timeline->roster;
        (*link)->id = ++pen->row_count * roster_worker_count(roster) + roster->self + 1;
        name_row(pen, group, (*link)->id);
    }
    (*link)->free_from = microseconds(pen, to);
    pen->row = (*link)->id;
    return true;
}

/* Leaves the event open within its arguments. `name` is quoted. */
static void open_slice(const struct pen *pen, const char *category, const char *name, double from,
                       double to)
{
    int64_t start = microseconds(pen, from);
    fprintf(pen->file,
            ",\n{\"ph\":\"X\",\"pid\":%u,\"tid\":%u,\"cat\":\"%s\",\"name\":%s,\"ts\":%" PRId64
            ",\"dur\":%" PRId64 ",\"args\":{\"tensor\":%s,\"number\":%" PRIu64,
            pen->timeline->roster->self + 1, pen->row, category, name, start,
            microseconds(pen, to) - start, pen->tensor.text, pen->record->ordinal);
}

static void write_slice(const struct pen *pen, const char *category, const char *name, double from,
                        double to)
{
    if (microseconds(pen, to) <= microseconds(pen, from))
        return;
    open_slice(pen, category, quote(name).text, from, to);
    fputs("}}", pen->file);
}

static bool write_operation(struct pen *pen, const struct operation_times *times)
{
    const struct record *record = pen->record;
    if (!take_row(pen, times->submitted, times->finished))
        return false;
    struct quoted what = quote(describe(&record->description).text);
    open_slice(pen, "operation", record->name ? pen->tensor.text : what.text, times->submitted,
               times->finished);
    fprintf(pen->file, ",\"step\":%" PRIu64 ",\"what\":%s,\"ready\":%" PRId64 "}}", record->step,
            what.text, microseconds(pen, times->ready));
    write_slice(pen, "wait", "wait for input", times->submitted, times->ready);
    write_slice(pen, "queue", "wait for turn", times->ready, times->started);
    write_slice(pen, "flight", "in flight", times->started, times->finished);
    return true;
}

static bool write_partition(struct pen *pen, const struct partition_times *times)
{
    const double *started = times->started, *ended = times->ended;
    if (!take_row(pen, started[PHASE_ENTER], ended[PHASE_LEAVE]))
        return false;
    write_slice(pen, "work", "enter", started[PHASE_ENTER], ended[PHASE_ENTER]);
    write_slice(pen, "wait", "wait to combine", ended[PHASE_ENTER], started[PHASE_COMBINE]);
    write_slice(pen, "work", "combine", started[PHASE_COMBINE], times->sent);
    bool travels = roster_has_lanes(pen->timeline->roster);
    if (travels)
        write_slice(pen, "network", "lanes", times->sent, ended[PHASE_COMBINE]);
    write_slice(pen, "wait", "wait to leave", travels ? ended[PHASE_COMBINE] : times->sent,
                started[PHASE_LEAVE]);
    write_slice(pen, "work", "leave", started[PHASE_LEAVE], ended[PHASE_LEAVE]);
    return true;
}

static double end_of(const struct record *record)
{
    return record->is_partition ? record->partition.ended[PHASE_LEAVE] : record->operation.finished;
}

/* In microseconds, or -1 if the clock was never compared. */
static int64_t clock_error(const struct pen *pen)
{
    const struct timeline *timeline = pen->timeline;
    if (timeline->count == 0 || timeline->roster->node_count == 1)
        return 0;
    double error =
        fmax(clock_offset_error(&pen->first, end_of(&timeline->records[0])),
             clock_offset_error(&pen->last, end_of(&timeline->records[timeline->count - 1])));
    return isfinite(error) ? llround(ceil(1e6 * error)) : -1;
}

static void write_header(const struct pen *pen)
{
    const struct roster *roster = pen->timeline->roster;
    fprintf(pen->file,
            "{\"otherData\":{\"gradsum_format\":%d,\"job\":\"%016" PRIx64 "\",\"rank\":%u,"
            "\"ranks\":%u,\"clock_error_us\":%" PRId64 "},\"traceEvents\":[\n"
            "{\"ph\":\"M\",\"pid\":%u,\"name\":\"process_name\",\"args\":{\"name\":%s}}",
            TIMELINE_FORMAT, roster->job, roster->self, roster_worker_count(roster),
            clock_error(pen), roster->self + 1, quote(roster_own_label(roster)).text);
}

static bool write_all(const struct timeline *timeline, FILE *file)
{
    const struct clock_offset *offsets = timeline->offsets;
    struct pen pen = {file, timeline, offsets[offsets[0].measured_at == 0], .last = offsets[1]};
    write_header(&pen);
    bool is_whole = true;
    for (size_t i = 0; i < timeline->count && is_whole; i++) {
        const struct record *record = pen.record = &timeline->records[i];
        pen.tensor = quote(record->name ? record->name : "");
        is_whole = record->is_partition ? write_partition(&pen, &record->partition)
                                        : write_operation(&pen, &record->operation);
    }
    fputs("\n]}\n", file);
    tdestroy(pen.groups, free_group);
    return is_whole && !ferror(file);
}

enum status timeline_write(const struct timeline *timeline, const char *folder, struct error *error)
{
    struct new_file file;
    TRY(new_file_open(&file, folder, TIMELINE_FILE, error));
    bool is_whole = write_all(timeline, file.stream);
    return new_file_close(
        &file, is_whole ? STATUS_OK : FAIL_ERRNO(error, "cannot write %s", file.path), error);
}
