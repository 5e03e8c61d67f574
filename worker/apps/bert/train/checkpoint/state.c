#include "worker/apps/bert/train/checkpoint/state.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

#include "worker/apps/bert/data/json_file.h"
#include "worker/apps/bert/hub/folder.h"
#include "worker/apps/bert/train/checkpoint/extras.h"

#define STATE_FILE "state.json"

enum {
    STATE_VERSION = 1
};

/* Those of these that are written. The tokenizer's files are there for Hugging Face alone. */
static const char *const checked_files[] = {CONFIG_FILE, WEIGHTS_FILE, FIRST_MOMENTS_FILE,
                                            SECOND_MOMENTS_FILE, EXTRAS_FILE};

/* JSON's numbers do not hold 64 bits everywhere. */
static json_t *hexadecimal(uint64_t value)
{
    return json_sprintf("%016" PRIx64, value);
}

static enum status open_member(const char *folder, const char *name, char path[PATH_MAX],
                               FILE **stream, struct error *error)
{
    TRY(path_join(path, folder, name, error));
    *stream = fopen(path, "rbe");
    if (!*stream && errno == ENOENT)
        return FAIL(error, STATUS_MISMATCH, "%s is missing", path);
    return *stream ? STATUS_OK : FAIL_ERRNO(error, "cannot read %s", path);
}

static enum status hash_stream(FILE *stream, const char *path, uint64_t *checksum,
                               struct error *error)
{
    XXH3_state_t *hash = XXH3_createState();
    if (!hash)
        return FAIL_MEMORY(error, "a checksum");
    XXH3_64bits_reset(hash);
    char block[64 * KIB];
    for (size_t got; (got = fread(block, 1, sizeof block, stream)) > 0;)
        XXH3_64bits_update(hash, block, got);
    *checksum = XXH3_64bits_digest(hash);
    XXH3_freeState(hash);
    return ferror(stream) ? FAIL_ERRNO(error, "cannot read %s", path) : STATUS_OK;
}

static enum status hash_file(const char *folder, const char *name, uint64_t *checksum,
                             struct error *error)
{
    char path[PATH_MAX];
    FILE *stream;
    TRY(open_member(folder, name, path, &stream, error));
    enum status status = hash_stream(stream, path, checksum, error);
    fclose(stream);
    return status;
}

/* Of the values, whatever their order and spacing. */
static enum status hash_state(const json_t *root, uint64_t *checksum, struct error *error)
{
    char *text = json_dumps(root, JSON_COMPACT | JSON_SORT_KEYS | JSON_REAL_PRECISION(15));
    if (!text)
        return FAIL_MEMORY(error, STATE_FILE);
    *checksum = XXH3_64bits(text, strlen(text));
    free(text);
    return STATUS_OK;
}

static json_t *pack(const struct checkpoint_state *state)
{
    /* clang-format off */
    return json_pack("{si sI sI sI sf sI sI sf sf so so so* ss s{}}",
        "version", STATE_VERSION,
        "step", (json_int_t)state->position.step,
        "sample", (json_int_t)state->position.sample,
        "epoch_samples", (json_int_t)state->position.epoch_samples,
        "epochs", state->position.epochs,
        "updates", (json_int_t)state->optimizer.updates,
        "clean_steps", (json_int_t)state->optimizer.clean_steps,
        "loss_scale", (double)state->optimizer.loss_scale,
        "last_norm", (double)state->optimizer.last_norm,
        "vocabulary", hexadecimal(state->vocabulary_digest),
        "corpus", hexadecimal(state->corpus_digest),
        "shared", state->shared_digest ? hexadecimal(state->shared_digest) : NULL,
        "recipe", state->recipe,
        "files");
    /* clang-format on */
}

static enum status add_checksums(json_t *root, const char *folder, struct error *error)
{
    uint64_t checksum = 0;
    int failed = 0;
    for (size_t i = 0; i < COUNT_OF(checked_files); i++) {
        if (!folder_has(folder, checked_files[i]))
            continue;
        TRY(hash_file(folder, checked_files[i], &checksum, error));
        failed |= json_object_set_new(json_object_get(root, "files"), checked_files[i],
                                      hexadecimal(checksum));
    }
    TRY(hash_state(root, &checksum, error));
    failed |= json_object_set_new(root, "checksum", hexadecimal(checksum));
    return failed ? FAIL_MEMORY(error, STATE_FILE) : STATUS_OK;
}

enum status state_write(const char *folder, const struct checkpoint_state *state,
                        struct error *error)
{
    json_t *root = pack(state);
    enum status status = add_checksums(root, folder, error);
    if (!status)
        status = file_save_json(folder, STATE_FILE, json_incref(root), error);
    json_decref(root);
    return status;
}

static uint64_t digest_at(const json_t *object, const char *key)
{
    const char *text = json_string_value(json_object_get(object, key));
    return text ? strtoull(text, NULL, 16) : 0;
}

static uint64_t count_at(const json_t *object, const char *key)
{
    return (uint64_t)json_integer_value(json_object_get(object, key));
}

static double number_at(const json_t *object, const char *key)
{
    return json_number_value(json_object_get(object, key));
}

static void unpack(const json_t *root, struct checkpoint_state *state)
{
    *state = (struct checkpoint_state){
        .position.step = (int64_t)count_at(root, "step"),
        .position.sample = count_at(root, "sample"),
        .position.epoch_samples = count_at(root, "epoch_samples"),
        .position.epochs = number_at(root, "epochs"),
        .optimizer.updates = count_at(root, "updates"),
        .optimizer.clean_steps = (uint32_t)count_at(root, "clean_steps"),
        .optimizer.loss_scale = (float)number_at(root, "loss_scale"),
        .optimizer.last_norm = (float)number_at(root, "last_norm"),
        .vocabulary_digest = digest_at(root, "vocabulary"),
        .corpus_digest = digest_at(root, "corpus"),
        .shared_digest = digest_at(root, "shared"),
    };
    const char *recipe = json_string_value(json_object_get(root, "recipe"));
    snprintf(state->recipe, sizeof state->recipe, "%s", recipe ? recipe : "");
}

static enum status refuse_checksum(const char *folder, const char *name, struct error *error)
{
    return FAIL(error, STATUS_MISMATCH, "%s/%s does not match its checksum", folder, name);
}

static enum status verify(json_t *root, const char *folder, struct error *error)
{
    if (count_at(root, "version") > STATE_VERSION)
        return FAIL(error, STATUS_UNSUPPORTED,
                    "%s has format version %" PRIu64
                    ", but this gradsum reads up to %d; upgrade it",
                    folder, count_at(root, "version"), STATE_VERSION);
    uint64_t expected = digest_at(root, "checksum"), checksum = 0;
    json_object_del(root, "checksum");
    TRY(hash_state(root, &checksum, error));
    if (checksum != expected)
        return refuse_checksum(folder, STATE_FILE, error);
    const json_t *files = json_object_get(root, "files");
    for (size_t i = 0; i < COUNT_OF(checked_files); i++) {
        if (!json_object_get(files, checked_files[i]))
            continue;
        TRY(hash_file(folder, checked_files[i], &checksum, error));
        if (checksum != digest_at(files, checked_files[i]))
            return refuse_checksum(folder, checked_files[i], error);
    }
    return STATUS_OK;
}

enum status state_read(const char *folder, struct checkpoint_state *state, struct error *error)
{
    char path[PATH_MAX];
    FILE *stream;
    TRY(open_member(folder, STATE_FILE, path, &stream, error));
    json_error_t complaint;
    json_t *root = json_loadf(stream, 0, &complaint);
    fclose(stream);
    if (!root)
        return FAIL(error, STATUS_MISMATCH, "%s, line %d: %s", path, complaint.line,
                    complaint.text);
    unpack(root, state);
    enum status status = verify(root, folder, error);
    json_decref(root);
    return status;
}
