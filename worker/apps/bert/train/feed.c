#include "worker/apps/bert/train/feed.h"

/* Held-out samples do not follow --seed, so that runs can be compared. */
enum {
    HELD_OUT_SEED = 0
};

static enum status open_corpora(struct feed *feed, const struct train_options *o,
                                struct error *error)
{
    TRY(corpus_open(&feed->training, o->data, error));
    if (!o->held_out)
        return STATUS_OK;
    TRY(corpus_open(&feed->held_out, o->held_out, error));
    if (feed->held_out.vocabulary_digest == feed->training.vocabulary_digest)
        return STATUS_OK;
    return FAIL(error, STATUS_MISMATCH,
                "%s and %s were prepared with different vocabularies or case settings; prepare "
                "the held-out text with --vocab %s",
                o->data, o->held_out, o->data);
}

static enum status add_phase(struct feed *feed, const struct train_options *options, int64_t length,
                             int64_t global_batch, struct error *error)
{
    struct phase *phase = &feed->phases[feed->phase_count++];
    phase->global_batch = (uint64_t)global_batch;
    struct sampler_settings settings = {
        .sequence_length = (int)length,
        .seed = (uint64_t)options->seed,
        .whole_words = options->whole_words,
        .single_segment = options->no_next_sentence,
    };
    TRY(sampler_init(&phase->training, &feed->training, settings, error));
    if (!options->held_out)
        return STATUS_OK;
    settings.seed = HELD_OUT_SEED;
    return sampler_init(&phase->held_out, &feed->held_out, settings, error);
}

enum status feed_open(struct feed *feed, const struct train_options *options, int rank, int ranks,
                      struct error *error)
{
    *feed = (struct feed){
        .steps = options->steps,
        .first_phase_steps = options->steps - options->long_steps,
        .rank = rank,
        .ranks = ranks,
    };
    TRY(open_corpora(feed, options, error));
    TRY(add_phase(feed, options, options->sequence_length, options->global_batch, error));
    if (options->long_steps == 0)
        return STATUS_OK;
    return add_phase(feed, options, options->long_length, options->long_global_batch, error);
}

void feed_close(struct feed *feed)
{
    for (int i = 0; i < feed->phase_count; i++) {
        loader_close(feed->phases[i].loader);
        sampler_free(&feed->phases[i].held_out);
        sampler_free(&feed->phases[i].training);
    }
    corpus_close(&feed->held_out);
    corpus_close(&feed->training);
}

static void fit_phase(const struct feed *feed, struct phase *phase, uint64_t most)
{
    uint64_t largest_share = divide_up(phase->global_batch, (uint64_t)feed->ranks);
    phase->micro_batch = (int)divide_up(largest_share, divide_up(largest_share, most));
}

struct bert_limits feed_fit(struct feed *feed, int most)
{
    struct phase *first = &feed->phases[0], *second = &feed->phases[1];
    fit_phase(feed, first, (uint64_t)most);
    struct bert_limits shorter = sampler_limits(&first->training, first->micro_batch);
    if (feed->phase_count == 1)
        return shorter;

    int split = second->training.settings.sequence_length / shorter.sequence_length;
    fit_phase(feed, second, divide_up(most, split));
    struct bert_limits room = sampler_limits(&second->training, second->micro_batch);
    room.split = split;
    room.sequences = (int)max_u64(room.sequences, divide_up(shorter.sequences, split));
    room.masked_per_sequence =
        (int)max_u64(room.masked_per_sequence, (uint64_t)split * shorter.masked_per_sequence);
    return room;
}

enum status feed_start(struct feed *feed, struct error *error)
{
    for (int i = 0; i < feed->phase_count; i++) {
        struct phase *phase = &feed->phases[i];
        struct bert_limits limits = sampler_limits(&phase->training, phase->micro_batch);
        TRY(loader_open(&phase->training, &limits, &phase->loader, error));
    }
    return STATUS_OK;
}

/* One of `parts` consecutive parts whose sizes differ by at most one. */
static struct sample_range part_of(struct sample_range whole, uint64_t part, uint64_t parts)
{
    uint64_t from = whole.count * part / parts, to = whole.count * (part + 1) / parts;
    return (struct sample_range){whole.first + from, to - from};
}

static struct share share_of(const struct feed *feed, const struct phase *phase,
                             struct sample_range samples, int rank)
{
    struct sample_range own = part_of(samples, (uint64_t)rank, (uint64_t)feed->ranks);
    return (struct share){own, max_u64(1, divide_up(own.count, (uint64_t)phase->micro_batch))};
}

struct share feed_share(const struct feed *feed, const struct phase *phase,
                        struct sample_range samples)
{
    return share_of(feed, phase, samples, feed->rank);
}

struct sample_range share_micro_batch(const struct share *share, uint64_t index)
{
    return part_of(share->samples, index, share->micro_batches);
}

/* Another length cuts the corpus into other passages, and so begins an epoch of its own. */
static uint64_t next_sample(const struct position *position, uint64_t epoch_samples)
{
    if (position->epoch_samples == 0 || position->epoch_samples == epoch_samples)
        return position->sample;
    return divide_up(position->sample, position->epoch_samples) * epoch_samples;
}

const struct phase *feed_phase(const struct feed *feed, int64_t step)
{
    return &feed->phases[feed->phase_count == 2 && step >= feed->first_phase_steps];
}

struct plan feed_plan_part(const struct feed *feed, const struct position *position, int rank)
{
    const struct phase *phase = feed_phase(feed, position->step);
    uint64_t epoch_samples = phase->training.passages.count;
    struct sample_range all = {next_sample(position, epoch_samples), phase->global_batch};
    struct share share = share_of(feed, phase, all, rank);
    struct sample_range averaged = feed->steps_alone ? share.samples : all;
    return (struct plan){
        .step = position->step,
        .phase = phase,
        .share = share,
        .masked_total = sampler_count_masks(&phase->training, averaged),
        .next_total = averaged.count,
        .after.step = position->step + 1,
        .after.sample = all.first + all.count,
        .after.epoch_samples = epoch_samples,
        .after.epochs = position->epochs + (double)all.count / (double)epoch_samples,
    };
}

void feed_expect(const struct plan *plan)
{
    for (uint64_t i = 0; i < plan->share.micro_batches; i++)
        loader_expect(plan->phase->loader, share_micro_batch(&plan->share, i));
}

struct plan feed_plan(const struct feed *feed, const struct position *position)
{
    const struct plan plan = feed_plan_part(feed, position, feed->rank);
    feed_expect(&plan);
    return plan;
}

static double step_tokens(const struct phase *phase)
{
    return (double)phase->global_batch * phase->training.settings.sequence_length;
}

double feed_steps_left(const struct feed *feed, const struct plan *plan)
{
    int64_t done = plan->after.step;
    int64_t turn = done > feed->first_phase_steps ? done : feed->first_phase_steps;
    return ((double)(turn - done) * step_tokens(&feed->phases[0]) +
            (double)(feed->steps - turn) * step_tokens(&feed->phases[1])) /
           step_tokens(plan->phase);
}
