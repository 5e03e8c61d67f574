/* Prints the batches that `gradsum-bert train` would see, one line of JSON each, so that tests can
 * inspect them and PyTorch can train on them. */
#include <inttypes.h>
#include <stdio.h>

#include "common/base/cli.h"
#include "common/base/log.h"
#include "worker/apps/bert/data/loader.h"

struct request {
    const char *data;
    int64_t length, seed, first, size, batches;
    bool whole_words, single_segment;
};

static void print_list(const char *name, const int32_t *values, int count)
{
    printf(", \"%s\": [", name);
    for (int i = 0; i < count; i++)
        printf("%s%" PRId32, i ? "," : "", values[i]);
    putchar(']');
}

static void print_batch(const struct sampler *sampler, struct sample_range range,
                        const struct bert_batch *batch)
{
    printf("{\"epoch_samples\": %" PRIu64 ", \"counted_masks\": %" PRIu64 ", \"passages\": [",
           sampler->passages.count, sampler_count_masks(sampler, range));
    for (int i = 0; i < batch->sequence_count; i++)
        printf("%s%" PRIu64, i ? "," : "", sampler_passage(sampler, batch->samples[i]));
    putchar(']');
    print_list("offsets", batch->offsets, batch->sequence_count + 1);
    print_list("next_labels", batch->next_labels, batch->sequence_count);
    print_list("tokens", batch->tokens, bert_batch_tokens(batch));
    print_list("types", batch->types, bert_batch_tokens(batch));
    print_list("masked_positions", batch->masked_positions, batch->masked_count);
    print_list("masked_labels", batch->masked_labels, batch->masked_count);
    puts("}");
}

static struct sample_range range_of(const struct request *request, int64_t batch)
{
    return (struct sample_range){request->first + batch * request->size, request->size};
}

static enum status dump(const struct request *request, struct corpus *corpus,
                        struct sampler *sampler, struct loader **loader, struct error *error)
{
    const struct sampler_settings settings = {(int)request->length, (uint64_t)request->seed,
                                              request->whole_words, request->single_segment};
    TRY(corpus_open(corpus, request->data, error));
    TRY(sampler_init(sampler, corpus, settings, error));
    struct bert_limits limits = sampler_limits(sampler, (int)request->size);
    TRY(loader_open(sampler, &limits, loader, error));
    for (int64_t i = 0; i < request->batches; i++) {
        const struct bert_batch *batch;
        loader_expect(*loader, range_of(request, i + 1));
        TRY(loader_take(*loader, range_of(request, i), &batch, error));
        print_batch(sampler, range_of(request, i), batch);
    }
    return STATUS_OK;
}

int main(int argc, char **argv)
{
    struct request request = {.length = 128, .size = 1, .batches = 1};
    const struct cli_option options[] = {
        {"data", CLI_TEXT, &request.data, "DIR", "The corpus", .required = true},
        {"seq-len", CLI_INTEGER, &request.length, "N", "As for train", .min = SAMPLE_MIN_LENGTH,
         .max = SAMPLE_MAX_LENGTH},
        {"seed", CLI_INTEGER, &request.seed, "N", "As for train", .max = 1e18},
        {"first", CLI_INTEGER, &request.first, "N", "The first sample", .max = 1e18},
        {"size", CLI_INTEGER, &request.size, "N", "Samples in a batch", .min = 1, .max = 1e5},
        {"batches", CLI_INTEGER, &request.batches, "N", "How many", .max = 1e9},
        {"whole-words", CLI_FLAG, &request.whole_words, .help = "Mask whole words"},
        {"single-segment", CLI_FLAG, &request.single_segment, .help = "Make no pairs"},
        {0},
    };
    const struct cli_command command = {
        .name = "dump_batches",
        .usage = "--data DIR [OPTION...]",
        .summary = "Prints training batches as JSON.",
        .example = "dump_batches --data corpus --size 32 --batches 400",
        .options = options,
    };
    cli_parse(&command, argc, argv);

    struct corpus corpus = {0};
    struct sampler sampler = {0};
    struct loader *loader = NULL;
    struct error error;
    enum status status = dump(&request, &corpus, &sampler, &loader, &error);
    if (status)
        log_error("%s", error.message);
    loader_close(loader);
    sampler_free(&sampler);
    corpus_close(&corpus);
    return status != STATUS_OK;
}
