#include "worker/apps/bert/data/prepare/input/pass.h"

#include "worker/apps/bert/data/prepare/input/formats/reader.h"

struct pass {
    const struct prepare_options *options;
    struct input_reader reader;
    struct pool *pool;
    struct chunk chunk;
    uint64_t bytes_before; /* in the inputs that are done */
};

static enum status feed(struct pass *pass, bool ends_input, struct error *error)
{
    struct chunk *chunk = &pass->chunk;
    chunk->name = pass->reader.name;
    chunk->format = pass->reader.format;
    chunk->field = format_has_records(chunk->format) ? prepare_field(pass->options) : NULL;
    chunk->bytes_done = pass->bytes_before + pass->reader.offset;
    chunk->ends_input = ends_input;
    return pool_feed(pass->pool, chunk, error);
}

static enum status add_line(void *user, const struct line *line, struct error *error)
{
    struct pass *pass = user;
    TRY(prepare_check_stop(pass->options, error));
    TRY(chunk_add(&pass->chunk, line, error));
    return pass->chunk.size < CHUNK_BYTES ? STATUS_OK : feed(pass, false, error);
}

/* The lines before a fault are fed too, since they may hold an earlier one. */
static enum status read_input(struct pass *pass, const struct input_file *input,
                              struct error *error)
{
    enum status status = input_read(&pass->reader, input, error);
    TRY(feed(pass, true, error));
    pass->bytes_before += pass->reader.offset;
    return status;
}

enum status pass_run(const struct task *task, const struct inputs *inputs,
                     const struct prepare_options *options, struct error *error)
{
    struct pass pass = {options, .reader = input_reader_make(inputs, options, add_line, &pass)};
    struct meter meter = meter_start(task->activity, inputs_size(inputs));
    enum status status = pool_start(task, options->threads, &meter, &pass.pool, error);
    for (size_t i = 0; i < inputs->count && !status; i++)
        status = read_input(&pass, &inputs->items[i], error);
    status = pool_finish(pass.pool, status, error);
    meter_clear(&meter);
    chunk_free(&pass.chunk);
    input_reader_free(&pass.reader);
    return status;
}
