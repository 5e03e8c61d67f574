#include "worker/apps/bert/train/checkpoint/extras.h"

#include <assert.h>
#include <stdlib.h>
#include <xxhash.h>

#include "worker/apps/bert/hub/export.h"
#include "worker/apps/bert/hub/folder.h"
#include "worker/apps/bert/hub/safetensors.h"

enum status extras_take(struct extras *extras, const char *name, uint64_t count,
                        enum extra_scope scope, struct extra **extra, struct error *error)
{
    for (*extra = extras->arrays; *extra < extras->arrays + extras->count; ++*extra) {
        if (strcmp((*extra)->name, name) == 0)
            return STATUS_OK;
    }
    assert(extras->count < MOST_EXTRAS);
    **extra = (struct extra){name, scope, calloc(count, sizeof(float)), count, false};
    if (!(*extra)->values)
        return FAIL_MEMORY(error, name);
    extras->count++;
    return STATUS_OK;
}

void extras_free(struct extras *extras)
{
    while (extras->count > 0)
        free(extras->arrays[--extras->count].values);
}

static int list(const struct extras *extras, enum extra_scope scope,
                struct named_vector vectors[MOST_EXTRAS])
{
    int count = 0;
    for (int i = 0; i < extras->count; i++) {
        const struct extra *extra = &extras->arrays[i];
        if (extra->scope == scope)
            vectors[count++] = (struct named_vector){extra->name, extra->values, extra->count};
    }
    return count;
}

bool extras_have(const struct extras *extras, enum extra_scope scope)
{
    struct named_vector vectors[MOST_EXTRAS];
    return list(extras, scope, vectors) > 0;
}

enum status extras_save(const struct extras *extras, enum extra_scope scope, const char *folder,
                        struct error *error)
{
    struct named_vector vectors[MOST_EXTRAS];
    int count = list(extras, scope, vectors);
    return count > 0 ? export_vectors(folder, EXTRAS_FILE, vectors, count, error) : STATUS_OK;
}

static enum status load_one(const struct safetensors *file, struct extra *extra,
                            struct error *error)
{
    if (!json_object_get(file->header, extra->name))
        return STATUS_OK;
    struct stored_tensor tensor;
    TRY(safetensors_find(file, extra->name, &tensor, error));
    extra->is_restored = tensor.count == extra->count;
    return extra->is_restored ? safetensors_read(file, &tensor, extra->values, error) : STATUS_OK;
}

enum status extras_load(struct extras *extras, enum extra_scope scope, const char *folder,
                        struct error *error)
{
    if (!folder_has(folder, EXTRAS_FILE))
        return STATUS_OK;
    char path[PATH_MAX];
    TRY(path_join(path, folder, EXTRAS_FILE, error));
    struct safetensors file;
    enum status status = safetensors_open(&file, path, error);
    for (int i = 0; !status && i < extras->count; i++) {
        if (extras->arrays[i].scope == scope)
            status = load_one(&file, &extras->arrays[i], error);
    }
    safetensors_close(&file);
    return status;
}

uint64_t extras_digest(const struct extras *extras)
{
    struct named_vector vectors[MOST_EXTRAS];
    uint64_t digest = 0;
    for (int i = 0, count = list(extras, EXTRA_SHARED, vectors); i < count; i++)
        digest = XXH3_64bits_withSeed(vectors[i].values, vectors[i].count * sizeof(float), digest);
    return digest;
}
