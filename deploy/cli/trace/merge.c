#include "deploy/cli/trace/merge.h"

#include <search.h>
#include <stdlib.h>
#include <string.h>

#include "proto/quotas.h"

/* One operation, over all ranks. */
struct meeting {
    char key[MAX_NAME_BYTES + 32]; /* first, so that a key can stand for a meeting in a search */
    size_t rank_count;
    json_int_t first_ready, last_ready;
    const struct source *last;
    const struct meeting *older;
};

struct merger {
    struct merge *merge;
    void *meetings; /* a tsearch() tree */
    const struct meeting *newest;
    bool lacks_memory;
    FILE *file;
    uint64_t written;
};

static json_int_t integer_in(const json_t *object, const char *key)
{
    return json_integer_value(json_object_get(object, key));
}

static const char *text_in(const json_t *object, const char *key)
{
    const char *text = json_string_value(json_object_get(object, key));
    return text ? text : "";
}

static int compare_keys(const void *one, const void *other)
{
    return strcmp(one, other);
}

/* Fills in the key of `wanted`. */
static struct meeting *find_meeting(struct merger *merger, const json_t *event,
                                    struct meeting *wanted)
{
    const json_t *args = json_object_get(event, "args");
    snprintf(wanted->key, sizeof wanted->key, "%lld %s", integer_in(args, "number"),
             text_in(args, "tensor"));
    struct meeting **found = tfind(wanted, &merger->meetings, compare_keys);
    return found ? *found : NULL;
}

static void note_arrival(void *owner, const struct source *source, json_t *event)
{
    struct merger *merger = owner;
    if (strcmp(text_in(event, "cat"), "operation") != 0)
        return;
    json_int_t ready = integer_in(json_object_get(event, "args"), "ready");
    struct meeting arrival = {"", 1, ready, ready, source, merger->newest};
    struct meeting *meeting = find_meeting(merger, event, &arrival);
    if (meeting) {
        meeting->rank_count++;
        meeting->first_ready = ready < meeting->first_ready ? ready : meeting->first_ready;
        meeting->last = ready > meeting->last_ready ? source : meeting->last;
        meeting->last_ready = ready > meeting->last_ready ? ready : meeting->last_ready;
        return;
    }
    meeting = malloc(sizeof *meeting);
    if (meeting)
        *meeting = arrival;
    if (!meeting || !tsearch(meeting, &merger->meetings, compare_keys)) {
        free(meeting);
        merger->lacks_memory = true;
        return;
    }
    merger->newest = meeting;
}

static bool has_latecomer(const struct merge *merge, const struct meeting *meeting)
{
    return meeting->rank_count == merge->source_count &&
           meeting->last_ready - meeting->first_ready > 2 * merge->clock_error;
}

static void count_meeting(struct merge *merge, const struct meeting *meeting)
{
    merge->operation_count += meeting->rank_count == merge->source_count;
    if (!has_latecomer(merge, meeting))
        return;
    struct lateness *lateness = &merge->lateness[meeting->last - merge->sources];
    lateness->count++;
    lateness->microseconds += (double)(meeting->last_ready - meeting->first_ready);
}

static void write_event(struct merger *merger, const json_t *event)
{
    fputs(merger->written++ ? ",\n" : "\n", merger->file);
    json_dumpf(event, merger->file, JSON_COMPACT);
}

static void write_part(struct merger *merger, json_t *event, json_int_t from, json_int_t to)
{
    json_object_set_new(event, "ts", json_integer(from));
    json_object_set_new(event, "dur", json_integer(to - from));
    if (to > from)
        write_event(merger, event);
}

static void copy_event(void *owner, const struct source *source, json_t *event)
{
    struct merger *merger = owner;
    const char *category = text_in(event, "cat");
    bool may_hide_wait =
        !strcmp(category, "queue") || !strcmp(category, "flight") || !strcmp(category, "network");
    struct meeting wanted, *meeting = may_hide_wait ? find_meeting(merger, event, &wanted) : NULL;
    json_int_t start = integer_in(event, "ts"), end = start + integer_in(event, "dur");
    if (!meeting || !has_latecomer(merger->merge, meeting) || meeting->last == source ||
        meeting->last_ready <= start) {
        write_event(merger, event);
        return;
    }
    json_int_t cut = meeting->last_ready < end ? meeting->last_ready : end;
    write_part(merger, event, cut, end);
    json_object_set_new(event, "cat", json_string("late"));
    json_object_set_new(event, "name", json_sprintf("wait for rank %d", meeting->last->rank));
    write_part(merger, event, start, cut);
}

static enum status run_passes(struct merger *merger, struct error *error)
{
    struct merge *merge = merger->merge;
    for (size_t i = 0; i < merge->source_count; i++)
        TRY(source_visit(&merge->sources[i], note_arrival, merger, error));
    if (merger->lacks_memory)
        return FAIL_MEMORY(error, "the operations of the traces");
    for (const struct meeting *meeting = merger->newest; meeting; meeting = meeting->older)
        count_meeting(merge, meeting);

    fputs("{\"traceEvents\":[", merger->file);
    for (size_t i = 0; i < merge->source_count; i++)
        TRY(source_visit(&merge->sources[i], copy_event, merger, error));
    fputs("\n]}\n", merger->file);
    return STATUS_OK;
}

enum status merge_write(struct merge *merge, FILE *file, struct error *error)
{
    struct merger merger = {merge, .file = file};
    enum status status = run_passes(&merger, error);
    tdestroy(merger.meetings, free);
    return status;
}
