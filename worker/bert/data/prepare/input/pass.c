#include "worker/bert/data/prepare/input/pass.h"

#include "worker/bert/data/prepare/input/records.h"

struct pass {
    const struct prepare_options *options;
    struct crew *crew;
    struct chunk chunk;
    uint64_t bytes_before; /* in the inputs that are done */
    bool format_known;
};

static enum status add_line(void *user, const struct line *line, struct error *error)
{
    struct pass *pass = user;
    struct chunk *chunk = &pass->chunk;
    TRY(prepare_check_stop(pass->options, error));
    if (!pass->format_known && !line_is_blank(line)) {
        pass->format_known = true;
        chunk->field = records_suspected(chunk->name, line) ? RECORDS_USUAL_FIELD : NULL;
    }
    TRY(chunk_add(chunk, line, error));
    chunk->bytes_done = pass->bytes_before + line->offset;
    return chunk->size < CHUNK_BYTES ? STATUS_OK : crew_feed(pass->crew, chunk, error);
}

/* The lines before a fault are fed too, since they may hold an earlier one. */
static enum status read_input(struct pass *pass, const struct input *input, struct error *error)
{
    struct chunk *chunk = &pass->chunk;
    chunk->name = input->name;
    chunk->field = pass->options->json_field;
    chunk->ends_input = false;
    pass->format_known = chunk->field || pass->options->plain_text;
    enum status status = lines_read_as(input->path, input->name, add_line, pass, error);
    chunk->ends_input = true;
    pass->bytes_before = chunk->bytes_done;
    TRY(crew_feed(pass->crew, chunk, error));
    return status;
}

enum status pass_run(const struct task *task, const struct inputs *inputs,
                     const struct prepare_options *options, struct error *error)
{
    struct pass pass = {.options = options};
    struct meter meter = meter_start(task->activity, inputs_size(inputs));
    enum status status =
        crew_start(task, options->threads, options->cased, &meter, &pass.crew, error);
    for (size_t i = 0; i < inputs->count && !status; i++)
        status = read_input(&pass, &inputs->items[i], error);
    status = crew_finish(pass.crew, status, error);
    meter_clear(&meter);
    chunk_free(&pass.chunk);
    return status;
}
