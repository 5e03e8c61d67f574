/* Makes BERT's samples, "[CLS] A [SEP] B [SEP]" with masks, from a corpus. Samples form one endless
 * sequence in which each epoch takes every passage once. A sample depends on nothing but the
 * corpus, the length, the seed and its number, so any rank can make any of them, and a run's place
 * in the data is one number. Once built, a sampler does not change, and any thread may use it. */
#pragma once

#include "worker/apps/bert/data/passages.h"
#include "worker/apps/bert/model/batch.h"

enum {
    SAMPLE_MIN_LENGTH = 8,
    SAMPLE_MAX_LENGTH = 4096,
};

struct sample_range {
    uint64_t first, count;
};

struct sampler_settings {
    int sequence_length;
    uint64_t seed;
    bool whole_words;    /* a word's pieces are masked together or not at all */
    bool single_segment; /* "[CLS] A [SEP]", with BERT_NO_LABEL for the next sentence */
};

struct sampler {
    struct passages passages;
    struct sampler_settings settings;
};

/* The corpus must outlive the sampler. Whatever the result, the sampler must be freed. */
enum status sampler_init(struct sampler *sampler, const struct corpus *corpus,
                         struct sampler_settings settings, struct error *error);

/* Also takes a zeroed sampler. */
void sampler_free(struct sampler *sampler);

/* Room for any `sequences` samples. */
struct bert_limits sampler_limits(const struct sampler *sampler, int sequences);

/* The number of the passage that a sample is made from. */
uint64_t sampler_passage(const struct sampler *sampler, uint64_t sample);

/* How many positions the samples mask. It reads no tokens, so it counts too many for the rare
 * sample whose whole words do not add up to its share. */
uint64_t sampler_count_masks(const struct sampler *sampler, struct sample_range range);

/* Replaces the batch's contents. */
enum status sampler_fill(const struct sampler *sampler, struct sample_range range,
                         struct bert_batch *batch, struct error *error);
