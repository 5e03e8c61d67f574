#include "deploy/cli/trace/source.h"

#include <stdio.h>
#include <string.h>

#include "common/settings/settings.h"
#include "worker/lib/observe/timeline.h"

enum {
    LINE_SIZE = 4096
};

/* In microseconds. Such times can be added without overflow, and a viewer holds them exactly. */
static bool is_time(json_int_t time)
{
    const json_int_t limit = (json_int_t)1 << 53;
    return time > -limit && time < limit;
}

static bool has_time(const json_t *object, const char *key)
{
    return is_time(json_integer_value(json_object_get(object, key)));
}

static enum status open_file(const struct source *source, FILE **file, char header[LINE_SIZE],
                             struct error *error)
{
    *file = fopen(source->path, "re");
    if (!*file)
        return FAIL_ERRNO(error, "cannot read %s", source->path);
    if (!fgets(header, LINE_SIZE, *file))
        header[0] = '\0';
    return STATUS_OK;
}

enum status source_read_header(struct source *source, struct error *error)
{
    FILE *file = NULL;
    char line[LINE_SIZE], closed[LINE_SIZE + 2];
    TRY(open_file(source, &file, line, error));
    fclose(file);
    snprintf(closed, sizeof closed, "%s]}", line);
    json_t *root = json_loads(closed, 0, NULL), *header = json_object_get(root, "otherData");
    json_int_t format = json_integer_value(json_object_get(header, "gradsum_format"));
    const char *job = "";
    bool is_sound =
        json_unpack(header, "{ss si si sI}", "job", &job, "rank", &source->rank, "ranks",
                    &source->rank_count, "clock_error_us", &source->clock_error) == 0 &&
        source->rank >= 0 && source->rank < source->rank_count &&
        source->rank_count <= MAX_MACHINES * MAX_LOCAL_SIZE && is_time(source->clock_error);
    snprintf(source->job, sizeof source->job, "%s", job);
    json_decref(root);
    if (format > TIMELINE_FORMAT)
        return FAIL(error, STATUS_UNSUPPORTED, "%s is from a newer version of gradsum",
                    source->path);
    if (format != TIMELINE_FORMAT || !is_sound)
        return FAIL(error, STATUS_ARGUMENT, "%s is not a rank's trace as gradsum writes it",
                    source->path);
    return STATUS_OK;
}

static enum status visit_lines(const struct source *source, FILE *file, event_visitor *visit,
                               void *owner, struct error *error)
{
    char line[LINE_SIZE];
    size_t number = 2;
    for (; fgets(line, sizeof line, file); number++) {
        if (starts_with(line, "]}"))
            return STATUS_OK;
        json_t *event = json_loads(line, JSON_DISABLE_EOF_CHECK, NULL);
        bool is_sound = json_is_object(event) && has_time(event, "ts") && has_time(event, "dur") &&
                        has_time(json_object_get(event, "args"), "ready");
        if (is_sound)
            visit(owner, source, event);
        json_decref(event);
        if (!is_sound)
            break;
    }
    return FAIL(error, STATUS_ARGUMENT, "%s is damaged or cut short at line %zu", source->path,
                number);
}

enum status source_visit(const struct source *source, event_visitor *visit, void *owner,
                         struct error *error)
{
    FILE *file = NULL;
    char header[LINE_SIZE];
    TRY(open_file(source, &file, header, error));
    enum status status = visit_lines(source, file, visit, owner, error);
    fclose(file);
    return status;
}
