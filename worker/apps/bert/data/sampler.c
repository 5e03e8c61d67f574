#include "worker/apps/bert/data/sampler.h"

#include <assert.h>
#include <string.h>

#include "worker/apps/bert/model/random.h"

enum {
    MASK_PERCENT = 15,
    FEISTEL_ROUNDS = 6,
    ATTEMPTS = 10,        /* at finding a random second part, under each of two rules */
    SENTENCE_REACH = 128, /* how far back to look for the start of a sentence */
};

/* One sample's stream of random numbers for one purpose. */
struct rng {
    uint64_t key, drawn;
};

static struct rng rng_for(const struct sampler *sampler, enum random_purpose purpose,
                          uint64_t sample)
{
    return (struct rng){.key = random_at(random_key(sampler->settings.seed, purpose), sample)};
}

static uint64_t draw_below(struct rng *rng, uint64_t bound)
{
    assert(bound > 0);
    return random_below(random_at(rng->key, rng->drawn++), bound);
}

/* [CLS], and a [SEP] after each part. */
static uint32_t count_markers(const struct sampler *sampler)
{
    return sampler->settings.single_segment ? 2 : 3;
}

enum status sampler_init(struct sampler *sampler, const struct corpus *corpus,
                         struct sampler_settings settings, struct error *error)
{
    sampler->settings = settings;
    return passages_init(&sampler->passages, corpus,
                         (uint32_t)settings.sequence_length - count_markers(sampler), error);
}

void sampler_free(struct sampler *sampler)
{
    passages_free(&sampler->passages);
}

/* ---- Order ---- */

/* A Feistel network permutes the numbers below the next power of four, and applying it until the
 * result is in range permutes those below `count`. A shuffle thus needs no memory. */
static uint64_t permute(uint64_t key, uint64_t count, uint64_t value)
{
    int half = 1;
    while ((count - 1) >> 2 * half)
        half++;
    uint64_t mask = (UINT64_C(1) << half) - 1;
    do {
        for (uint64_t round = 0; round < FEISTEL_ROUNDS; round++) {
            uint64_t high = value >> half, low = value & mask;
            value = low << half | ((high ^ random_at(key, low * FEISTEL_ROUNDS + round)) & mask);
        }
    } while (value >= count);
    return value;
}

uint64_t sampler_passage(const struct sampler *sampler, uint64_t sample)
{
    uint64_t count = sampler->passages.count, epoch = sample / count;
    return permute(random_at(random_key(sampler->settings.seed, RANDOM_ORDER), epoch), count,
                   sample % count);
}

/* ---- Pairs ---- */

/* A passage's tokens in two parts. A random second part is as long as the one that it replaces, so
 * that lengths do not give the answer away, and a sample's length is its passage's. A single
 * segment has an empty second part. */
struct pair {
    struct passage passage;
    uint32_t split;
    int32_t label; /* whether the second part is random, or BERT_NO_LABEL */
    uint32_t tokens[SAMPLE_MAX_LENGTH];
};

static enum status read_tokens(const struct sampler *sampler, const struct shard *shard,
                               struct span span, uint32_t *tokens, struct error *error)
{
    TRY(shard_read(shard, span, tokens, error));
    for (uint32_t i = 0; i < span.length; i++) {
        if (token_id(tokens[i]) >= sampler->passages.corpus->vocabulary.size)
            return FAIL(error, STATUS_ARGUMENT,
                        "%s holds the id %u, which its vocabulary lacks; prepare it again",
                        shard->path, token_id(tokens[i]));
    }
    return STATUS_OK;
}

/* At the start of a sentence, or anywhere if the passage lies within one. */
static uint32_t choose_split(const struct pair *pair, struct rng *rng)
{
    uint32_t length = pair->passage.span.length, starts = 0;
    for (uint32_t i = 1; i < length; i++)
        starts += token_starts_sentence(pair->tokens[i]);
    if (starts == 0)
        return 1 + (uint32_t)draw_below(rng, length - 1);
    uint32_t split = 0;
    for (uint64_t left = draw_below(rng, starts) + 1; left > 0;)
        left -= token_starts_sentence(pair->tokens[++split]);
    return split;
}

/* False if the document at the place drawn is too short. */
static bool draw_passage(const struct corpus *corpus, uint32_t length, struct rng *rng,
                         struct passage *drawn)
{
    uint64_t position = draw_below(rng, corpus->token_count);
    size_t shard = corpus_shard_around(corpus, position);
    uint32_t start = (uint32_t)(position - corpus->shard_starts[shard]);
    struct span document = shard_document_around(&corpus->shards[shard], start);
    if (document.length < length)
        return false;
    start = (uint32_t)min_u64(start, document.start + document.length - length);
    *drawn = (struct passage){&corpus->shards[shard], {start, length}, document};
    return true;
}

static bool same_document(const struct passage *a, const struct passage *b)
{
    return a->shard == b->shard && a->document.start == b->document.start;
}

static bool far_apart(struct span own, struct span other)
{
    return other.start + other.length <= own.start ||
           other.start >= own.start + own.length + SENTENCE_REACH;
}

/* From another document; failing that, from elsewhere in the same one. */
static bool find_random_part(const struct sampler *sampler, const struct pair *pair,
                             struct rng *rng, struct passage *random_part)
{
    const struct passage *own = &pair->passage;
    for (int attempt = 0; attempt < 2 * ATTEMPTS; attempt++) {
        if (!draw_passage(sampler->passages.corpus, own->span.length - pair->split, rng,
                          random_part))
            continue;
        if (!same_document(own, random_part) ||
            (attempt >= ATTEMPTS && far_apart(own->span, random_part->span)))
            return true;
    }
    return false;
}

/* The random part is moved back to the start of its sentence if the true second part starts one. */
static enum status replace_second_part(const struct sampler *sampler, struct pair *pair,
                                       const struct passage *random_part, struct error *error)
{
    uint32_t tokens[SENTENCE_REACH + SAMPLE_MAX_LENGTH], back = 0;
    struct span span = random_part->span;
    if (token_starts_sentence(pair->tokens[pair->split]))
        back = (uint32_t)min_u64(SENTENCE_REACH, span.start - random_part->document.start);
    TRY(read_tokens(sampler, random_part->shard,
                    (struct span){span.start - back, span.length + back}, tokens, error));
    while (back > 0 && !token_starts_sentence(tokens[back]))
        back--;
    memcpy(pair->tokens + pair->split, tokens + back, span.length * sizeof *tokens);
    return STATUS_OK;
}

static enum status make_pair(const struct sampler *sampler, uint64_t sample, struct pair *pair,
                             struct error *error)
{
    struct rng rng = rng_for(sampler, RANDOM_PAIRING, sample);
    pair->passage = passages_get(&sampler->passages, sampler_passage(sampler, sample));
    TRY(read_tokens(sampler, pair->passage.shard, pair->passage.span, pair->tokens, error));
    if (sampler->settings.single_segment) {
        pair->split = pair->passage.span.length;
        pair->label = BERT_NO_LABEL;
        return STATUS_OK;
    }
    pair->split = choose_split(pair, &rng);
    struct passage random_part;
    pair->label = draw_below(&rng, 2) && find_random_part(sampler, pair, &rng, &random_part);
    return pair->label ? replace_second_part(sampler, pair, &random_part, error) : STATUS_OK;
}

/* Where the passage's token stands in the sample. */
static int32_t place_of(const struct pair *pair, uint32_t index)
{
    return (int32_t)(1 + index + (index >= pair->split));
}

static void append_pair(const struct sampler *sampler, const struct pair *pair, uint64_t sample,
                        struct bert_batch *batch)
{
    const uint32_t *special = sampler->passages.corpus->vocabulary.special;
    int32_t start = bert_batch_tokens(batch), *ids = batch->tokens + start;
    uint32_t length = pair->passage.span.length, total = length + count_markers(sampler);
    ids[0] = (int32_t)special[SPECIAL_CLS];
    for (uint32_t i = 0; i < length; i++)
        ids[place_of(pair, i)] = (int32_t)token_id(pair->tokens[i]);
    ids[1 + pair->split] = ids[total - 1] = (int32_t)special[SPECIAL_SEP];
    for (uint32_t i = 0; i < total; i++)
        batch->types[start + (int32_t)i] = i > 1 + pair->split;

    batch->samples[batch->sequence_count] = sample;
    batch->next_labels[batch->sequence_count] = pair->label;
    batch->offsets[++batch->sequence_count] = start + (int32_t)total;
}

/* ---- Masks ---- */

static uint32_t masks_for(uint32_t length)
{
    return (uint32_t)max_u64(1, (length * MASK_PERCENT + 50) / 100);
}

uint64_t sampler_count_masks(const struct sampler *sampler, struct sample_range range)
{
    uint64_t count = 0;
    for (uint64_t sample = range.first; sample < range.first + range.count; sample++)
        count += masks_for(
            passages_get(&sampler->passages, sampler_passage(sampler, sample)).span.length);
    return count;
}

struct bert_limits sampler_limits(const struct sampler *sampler, int sequences)
{
    return (struct bert_limits){
        .sequences = sequences,
        .sequence_length = sampler->settings.sequence_length,
        .masked_per_sequence = (int)masks_for(sampler->passages.max_length),
        .split = 1,
    };
}

/* Eight in ten become [MASK], one becomes a random token, and one stays. */
static void mask_position(const struct vocabulary *vocabulary, int32_t position, struct rng *rng,
                          struct bert_batch *batch)
{
    batch->masked_positions[batch->masked_count] = position;
    batch->masked_labels[batch->masked_count++] = batch->tokens[position];
    uint64_t choice = draw_below(rng, 10);
    if (choice < 8)
        batch->tokens[position] = (int32_t)vocabulary->special[SPECIAL_MASK];
    else if (choice == 8)
        batch->tokens[position] = (int32_t)draw_below(rng, vocabulary->size);
}

/* Taking each token with the chance "still wanted over still left" picks an exact number, uniformly
 * and in ascending order. */
static void mask_tokens(const struct vocabulary *vocabulary, const struct pair *pair,
                        struct rng rng, struct bert_batch *batch)
{
    int32_t start = batch->offsets[batch->sequence_count - 1];
    uint32_t length = pair->passage.span.length;
    for (uint32_t i = 0, wanted = masks_for(length); wanted > 0; i++) {
        if (draw_below(&rng, length - i) >= wanted)
            continue;
        mask_position(vocabulary, start + place_of(pair, i), &rng, batch);
        wanted--;
    }
}

/* A word goes on across the [SEP], since a pair may be split inside one. */
static uint32_t find_words(const struct vocabulary *vocabulary, const struct pair *pair,
                           struct span *words)
{
    uint32_t count = 0;
    for (uint32_t i = 0; i < pair->passage.span.length; i++) {
        if (count > 0 && vocabulary_continues_word(vocabulary, token_id(pair->tokens[i])))
            words[count - 1].length++;
        else
            words[count++] = (struct span){i, 1};
    }
    return count;
}

/* Takes words in a random order, and passes over those that would exceed the sample's share. */
static void mask_words(const struct vocabulary *vocabulary, const struct pair *pair, struct rng rng,
                       struct bert_batch *batch)
{
    struct span words[SAMPLE_MAX_LENGTH];
    bool chosen[SAMPLE_MAX_LENGTH] = {0};
    uint32_t length = pair->passage.span.length, left = find_words(vocabulary, pair, words);
    for (uint32_t wanted = masks_for(length); wanted > 0 && left > 0;) {
        struct span *drawn = &words[draw_below(&rng, left)];
        if (drawn->length <= wanted) {
            memset(chosen + drawn->start, true, drawn->length);
            wanted -= drawn->length;
        }
        *drawn = words[--left];
    }
    int32_t start = batch->offsets[batch->sequence_count - 1];
    for (uint32_t i = 0; i < length; i++) {
        if (chosen[i])
            mask_position(vocabulary, start + place_of(pair, i), &rng, batch);
    }
}

enum status sampler_fill(const struct sampler *sampler, struct sample_range range,
                         struct bert_batch *batch, struct error *error)
{
    const struct vocabulary *vocabulary = &sampler->passages.corpus->vocabulary;
    batch->sequence_count = batch->masked_count = 0;
    for (uint64_t sample = range.first; sample < range.first + range.count; sample++) {
        struct pair pair;
        TRY(make_pair(sampler, sample, &pair, error));
        if (sample == range.first) /* samples are shuffled, so every shard has its turn */
            TRY(shard_check_path(pair.passage.shard, error));
        append_pair(sampler, &pair, sample, batch);
        struct rng rng = rng_for(sampler, RANDOM_MASKING, sample);
        if (sampler->settings.whole_words)
            mask_words(vocabulary, &pair, rng, batch);
        else
            mask_tokens(vocabulary, &pair, rng, batch);
    }
    return STATUS_OK;
}
