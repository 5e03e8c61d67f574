#include "worker/apps/bert/data/prepare/counting.h"

#include "worker/apps/bert/data/prepare/input/pass.h"
#include "worker/apps/bert/text/learn/learn.h"

struct counts {
    struct tally words;
    bool altered; /* some word was */
};

struct counting {
    struct counts total;
    bool cased;
    bool on_trial; /* the first altered word ends the pass */
};

struct counter {
    struct counts *counts;
    struct splitter *splitter;
};

static enum status count_line(void *user, const struct line *line, struct error *error)
{
    const struct counter *counter = user;
    struct counts *counts = counter->counts;
    return learn_count_words(&counts->words, counter->splitter, line, &counts->altered, error);
}

static enum status count_chunk(struct workspace *workspace, struct counts *counts,
                               struct error *error)
{
    return chunk_visit(&workspace->chunk, count_line,
                       &(struct counter){counts, &workspace->splitter}, error);
}

/* A large chunk could have so many words that some would be forgotten. */
static enum status count_apart(struct workspace *workspace, struct error *error)
{
    const struct counting *counting = workspace->owner;
    struct counts *own = workspace->result;
    TRY(splitter_follow(&workspace->splitter, normalizer_usual(counting->cased), NULL, error));
    tally_clear(&own->words);
    return chunk_is_large(&workspace->chunk) ? STATUS_OK : count_chunk(workspace, own, error);
}

/* Which words are forgotten must not depend on where chunks end, or a trailing space could change
 * the vocabulary. So a chunk in which that may happen is counted again, word by word. */
static enum status add_to_total(struct workspace *workspace, struct error *error)
{
    struct counting *counting = workspace->owner;
    struct counts *total = &counting->total, *own = workspace->result;
    if (chunk_is_large(&workspace->chunk) || !learn_has_room(&total->words, &own->words))
        TRY(count_chunk(workspace, total, error));
    else
        TRY(tally_merge(&total->words, &own->words, error));
    total->altered |= own->altered;
    if (counting->on_trial && total->altered)
        return FAIL(error, STATUS_MISMATCH, "lower-casing would harm the text");
    return STATUS_OK;
}

static void free_counts(void *counts)
{
    tally_free(&((struct counts *)counts)->words);
}

enum status count_words(struct tally *words, bool *cased, const struct inputs *inputs,
                        const struct prepare_options *options, struct error *error)
{
    struct counting counting = {.cased = options->cased,
                                .on_trial = !options->cased && !options->uncased};
    const struct task task = {
        .activity = "counting words",
        .owner = &counting,
        .result_size = sizeof(struct counts),
        .work = count_apart,
        .commit = add_to_total,
        .free_result = free_counts,
    };
    enum status status = pass_run(&task, inputs, options, error);
    if (counting.on_trial && counting.total.altered) {
        free_counts(&counting.total);
        counting = (struct counting){.cased = true};
        status = pass_run(&task, inputs, options, error);
    }
    *words = counting.total.words;
    *cased = counting.cased;
    return status;
}
