/* The files of a Hugging Face model, a checkpoint or a run. The first byte says which follows. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#include <xxhash.h>

#include "tests/fuzz/rig/fuzz.h"
#include "worker/apps/bert/data/tokenizer/tokenizer.h"
#include "worker/apps/bert/hub/folder.h"
#include "worker/apps/bert/hub/import.h"
#include "worker/apps/bert/hub/safetensors.h"
#include "worker/apps/bert/model/backend.h"
#include "worker/apps/bert/text/splitter.h"
#include "worker/apps/bert/train/checkpoint/state.h"
#include "worker/apps/bert/train/checkpoint/storage.h"
#include "worker/apps/bert/train/output/metrics.h"

static struct corpus corpus = {.folder = "the corpus"};
static struct bert_backend *backend;
static struct bert_model *model;

static enum status make_smallest_model(struct error *error)
{
    for (int i = 0; i < SPECIAL_COUNT; i++)
        TRY(vocabulary_add(&corpus.vocabulary, special_tokens[i], strlen(special_tokens[i]),
                           error));
    TRY(vocabulary_finish(&corpus.vocabulary, "the vocabulary", error));
    const struct bert_config config = {SPECIAL_COUNT, 8, 1, 1, 8, 8, 2, .layer_norm_eps = 1e-12};
    TRY(bert_backend_open(&(struct bert_backend_options){.device = BERT_DEVICE_CPU}, &backend,
                          error));
    return bert_model_create(backend, &config, &(struct bert_limits){1, 8, 1, 1}, &model, error);
}

static enum status read_config(struct input input, struct error *error)
{
    struct bert_config config;
    scratch_write(CONFIG_FILE, input);
    TRY(import_config(scratch_folder(), &corpus, &config, error));
    REQUIRE(bert_config_check(&config, error) == STATUS_OK && config.vocab_size >= SPECIAL_COUNT);
    return STATUS_OK;
}

/* The text must become ids of the vocabulary. */
static void tokenize(const struct vocabulary *vocabulary, struct input text)
{
    char *copy = copy_of(text);
    struct splitter splitter = {0};
    struct error error;
    REQUIRE(!splitter_follow(&splitter, vocabulary->normalizer, &vocabulary->added, &error));
    size_t length = utf8_valid_length(copy, text.size);
    copy[length] = '\0';
    REQUIRE(splitter_start(&splitter, &(struct line){.text = copy, .length = length}));
    for (struct word word; splitter_next(&splitter, &word);) {
        uint32_t ids[WORD_MAX_CHARACTERS];
        REQUIRE(word.source >= copy && word.source <= copy + length);
        for (size_t i = vocabulary_encode(vocabulary, &word, ids); i-- > 0;)
            REQUIRE(ids[i] < vocabulary->size);
    }
    splitter_free(&splitter);
    free(copy);
}

/* The parts are vocab.txt or tokenizer.json, the other files, which may be empty, and a text. */
static enum status read_tokenizer(struct input input, struct error *error)
{
    const char *const others[] = {SETTINGS_FILE, ADDED_TOKENS_FILE, SPECIAL_TOKENS_FILE,
                                  CONFIG_FILE};
    struct input part = take_part(&input);
    scratch_write(part.size > 0 && part.bytes[0] == '{' ? PIPELINE_FILE : VOCABULARY_FILE, part);
    for (size_t i = 0; i < COUNT_OF(others); i++)
        if ((part = take_part(&input)).size > 1)
            scratch_write(others[i], part);
    struct vocabulary vocabulary;
    enum status status = tokenizer_choose(&vocabulary, scratch_folder(), CASE_EITHER, error);
    if (accepted(status, error)) {
        struct error mismatch;
        accepted(import_tokenizer(scratch_folder(), &corpus, &mismatch), &mismatch);
        tokenize(&vocabulary, input);
    }
    vocabulary_free(&vocabulary);
    return status;
}

/* The model asks only for names and shapes that it knows. */
static void read_every_tensor(const struct safetensors *file)
{
    const char *name;
    json_t *entry;
    json_object_foreach (file->header, name, entry) {
        struct stored_tensor tensor;
        struct error error;
        if (!accepted(safetensors_find(file, name, &tensor, &error), &error))
            continue;
        REQUIRE(tensor.count <= file->data_size);
        float *values = calloc(tensor.count, sizeof *values);
        REQUIRE(values);
        accepted(safetensors_read(file, &tensor, values, &error), &error);
        free(values);
    }
}

static enum status read_weights(struct input input, struct error *error)
{
    struct safetensors file;
    if (accepted(safetensors_open(&file, scratch_write(WEIGHTS_FILE, input), error), error))
        read_every_tensor(&file);
    safetensors_close(&file);
    return import_plane(scratch_folder(), WEIGHTS_FILE, model, BERT_WEIGHTS, error);
}

/* A header and the data, as two parts, so that the header can change its length. */
static enum status read_weights_in_parts(struct input input, struct error *error)
{
    struct input header = take_part(&input);
    uint64_t length = header.size;
    size_t size = sizeof length + length + input.size;
    uint8_t *file = malloc(size);
    REQUIRE(file);
    void *data = mempcpy(mempcpy(file, &length, sizeof length), header.bytes, length);
    memcpy(data, input.bytes, input.size);
    enum status status = read_weights((struct input){file, size}, error);
    free(file);
    return status;
}

/* The text, to be freed, with the checksum that docs/reference/formats.md asks for; NULL
 * unless it is an object that has none. */
static char *with_checksum(struct input input)
{
    json_t *root = json_loadb((const char *)input.bytes, input.size, 0, NULL);
    size_t flags = JSON_COMPACT | JSON_SORT_KEYS | JSON_REAL_PRECISION(15);
    char *text = NULL;
    if (json_is_object(root) && !json_object_get(root, "checksum")) {
        char *values = json_dumps(root, flags);
        uint64_t checksum = XXH3_64bits(values, strlen(values));
        free(values);
        json_object_set_new(root, "checksum", json_sprintf("%016" PRIx64, checksum));
        text = json_dumps(root, 0);
    }
    json_decref(root);
    return text;
}

/* The other files are empty. */
static enum status read_state(struct input input, struct error *error)
{
    const char *const others[] = {CONFIG_FILE, WEIGHTS_FILE, FIRST_MOMENTS_FILE,
                                  SECOND_MOMENTS_FILE};
    for (size_t i = 0; i < COUNT_OF(others); i++)
        scratch_write(others[i], take_bytes(&input, 0));
    char *text = with_checksum(input);
    scratch_write("state.json", text ? (struct input){(uint8_t *)text, strlen(text)} : input);
    free(text);
    struct checkpoint_state state;
    TRY(state_read(scratch_folder(), &state, error));
    return bert_model_restore(model, &state.optimizer, error);
}

/* What --resume finds in the output folder: the name of one more file, and metrics.jsonl. */
static enum status read_output(struct input input, struct error *error)
{
    char *name = copy_of(take_part(&input));
    if (name[0] && name[0] != '.' && !strchr(name, '/') && strlen(name) <= NAME_MAX)
        scratch_write(name, take_bytes(&input, 0));
    free(name);
    int64_t step;
    char path[PATH_MAX];
    TRY(storage_latest_before(scratch_folder(), INT64_MAX, &step, error));
    TRY(storage_path(path, scratch_folder(), step, error));
    REQUIRE(step == 0 || access(path, F_OK) == 0);

    struct metrics metrics = {0};
    enum status status = events_open(&metrics.events, scratch_folder(), step, error);
    metrics_close(&metrics);
    TRY(status);
    metrics = (struct metrics){0};
    scratch_write("metrics.jsonl", input);
    status = metrics_open(&metrics, scratch_folder(), step, error);
    size_t kept = status == STATUS_OK ? (size_t)ftello(metrics.stream) : 0;
    REQUIRE(kept == 0 || (kept <= input.size && input.bytes[kept - 1] == '\n'));
    metrics_close(&metrics);
    return status;
}

bool fuzz(struct input input)
{
    static enum status (*const readers[])(struct input, struct error *) = {
        read_config, read_tokenizer, read_weights, read_weights_in_parts, read_state, read_output};
    struct error error;
    REQUIRE(model || make_smallest_model(&error) == STATUS_OK);
    size_t chosen = (uint8_t)(take_byte(&input) - '0') % COUNT_OF(readers);
    return accepted(readers[chosen](input, &error), &error);
}
