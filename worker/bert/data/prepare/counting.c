#include "worker/bert/data/prepare/counting.h"

#include "worker/bert/data/prepare/input/pass.h"
#include "worker/bert/text/learn/learn.h"

struct counter {
    struct tally *words;
    struct splitter *splitter;
};

static enum status count_line(void *user, const struct line *line, struct error *error)
{
    const struct counter *counter = user;
    return learn_count_words(counter->words, counter->splitter, line, error);
}

static enum status count_chunk(struct desk *desk, struct tally *words, struct error *error)
{
    return chunk_visit(&desk->chunk, count_line, &(struct counter){words, &desk->splitter}, error);
}

/* A large chunk could have so many words that some would be forgotten. */
static enum status count_apart(struct desk *desk, struct error *error)
{
    tally_clear(desk->result);
    return chunk_is_large(&desk->chunk) ? STATUS_OK : count_chunk(desk, desk->result, error);
}

/* Which words are forgotten must not depend on where chunks end, or a trailing space could change
 * the vocabulary. So a chunk in which that may happen is counted again, word by word. */
static enum status add_to_total(struct desk *desk, struct error *error)
{
    if (chunk_is_large(&desk->chunk) || !learn_has_room(desk->owner, desk->result))
        return count_chunk(desk, desk->owner, error);
    return tally_merge(desk->owner, desk->result, error);
}

static void free_tally(void *tally)
{
    tally_free(tally);
}

enum status count_words(struct tally *words, const struct inputs *inputs,
                        const struct prepare_options *options, struct error *error)
{
    const struct task task = {
        .activity = "counting words",
        .owner = words,
        .result_size = sizeof(struct tally),
        .work = count_apart,
        .commit = add_to_total,
        .free_result = free_tally,
    };
    return pass_run(&task, inputs, options, error);
}
