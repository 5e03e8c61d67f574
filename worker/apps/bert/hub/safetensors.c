#include "worker/apps/bert/hub/safetensors.h"

#include <inttypes.h>
#include <math.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#define MAX_HEADER_BYTES (100 * MIB)

static float from_f32(uint32_t bits)
{
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static float from_bf16(uint32_t bits)
{
    return from_f32(bits << 16);
}

/* In a float's place, the fields are right but for the exponent's bias; subnormals too. */
static float from_f16(uint32_t bits)
{
    if ((bits & 0x7c00) == 0x7c00)
        return NAN;
    return from_f32((bits & 0x8000) << 16 | (bits & 0x7fff) << 13) * 0x1p112F;
}

static const struct stored_type {
    const char *name;
    size_t size;
    float (*widen)(uint32_t bits);
} types[] = {{"F32", 4, from_f32}, {"F16", 2, from_f16}, {"BF16", 2, from_bf16}};

static enum status read_at(const struct safetensors *file, uint64_t offset, void *bytes,
                           size_t size, struct error *error)
{
    if (fseeko(file->stream, (off_t)offset, SEEK_SET) == 0 &&
        fread(bytes, 1, size, file->stream) == size)
        return STATUS_OK;
    if (feof(file->stream))
        return FAIL(error, STATUS_ARGUMENT, "%s is cut short; fetch it again", file->path);
    return FAIL_ERRNO(error, "cannot read %s", file->path);
}

static enum status read_header(struct safetensors *file, uint64_t length, struct error *error)
{
    char *text = malloc(length + 1);
    if (!text)
        return FAIL_MEMORY(error, file->path);
    enum status status = read_at(file, sizeof length, text, length, error);
    if (!status)
        file->header = json_loadb(text, length, JSON_REJECT_DUPLICATES, NULL);
    free(text);
    TRY(status);
    if (!json_is_object(file->header))
        return FAIL(error, STATUS_ARGUMENT, "%s has a damaged header", file->path);
    json_object_del(file->header, "__metadata__");
    return STATUS_OK;
}

enum status safetensors_open(struct safetensors *file, const char *path, struct error *error)
{
    *file = (struct safetensors){.path = path, .stream = fopen(path, "rbe")};
    struct stat info;
    if (!file->stream || fstat(fileno(file->stream), &info) != 0)
        return FAIL_ERRNO(error, "cannot open %s", path);
    uint64_t length;
    TRY(read_at(file, 0, &length, sizeof length, error));
    if (memcmp(&length, "version ", sizeof length) == 0)
        return FAIL(error, STATUS_ARGUMENT, "%s is a Git LFS pointer; run 'git lfs pull'", path);
    if (length > MAX_HEADER_BYTES)
        return FAIL(error, STATUS_ARGUMENT, "%s is not a safetensors file", path);
    TRY(read_header(file, length, error));
    file->data_start = sizeof length + length;
    file->data_size = (uint64_t)info.st_size - file->data_start;
    return STATUS_OK;
}

void safetensors_close(struct safetensors *file)
{
    json_decref(file->header);
    if (file->stream)
        fclose(file->stream);
}

static const struct stored_type *type_called(const char *name)
{
    for (size_t i = 0; i < COUNT_OF(types); i++)
        if (strcmp(types[i].name, name) == 0)
            return &types[i];
    return NULL;
}

static bool take_shape(struct stored_tensor *tensor, const json_t *shape)
{
    if (json_array_size(shape) < 1 || json_array_size(shape) > COUNT_OF(tensor->shape))
        return false;
    tensor->dimensions = (int)json_array_size(shape);
    tensor->count = 1;
    for (int i = 0; i < tensor->dimensions; i++) {
        tensor->shape[i] = json_integer_value(json_array_get(shape, (size_t)i));
        if (tensor->shape[i] < 1 || tensor->shape[i] > INT32_MAX)
            return false;
        tensor->count *= (uint64_t)tensor->shape[i];
    }
    return true;
}

enum status safetensors_find(const struct safetensors *file, const char *name,
                             struct stored_tensor *tensor, struct error *error)
{
    *tensor = (struct stored_tensor){.name = name};
    const char *type;
    json_t *shape;
    json_int_t start, end;
    if (json_unpack(json_object_get(file->header, name), "{ss so s[II]}", "dtype", &type, "shape",
                    &shape, "data_offsets", &start, &end) != 0 ||
        start < 0 || end < start || !take_shape(tensor, shape))
        return FAIL(error, STATUS_ARGUMENT, "%s: the entry of %s is damaged", file->path, name);
    tensor->offset = (uint64_t)start;
    tensor->type = type_called(type);
    if (!tensor->type)
        return FAIL(error, STATUS_UNSUPPORTED, "%s: %s is %.20s; only F32, F16 and BF16 are read",
                    file->path, name, type);
    if ((uint64_t)(end - start) != tensor->count * tensor->type->size)
        return FAIL(error, STATUS_ARGUMENT, "%s: %s has %lld bytes for %" PRIu64 " values of %s",
                    file->path, name, end - start, tensor->count, type);
    if ((uint64_t)end > file->data_size)
        return FAIL(error, STATUS_ARGUMENT, "%s is cut short before the end of %s; fetch it again",
                    file->path, name);
    return STATUS_OK;
}

/* The values widen in place, so the last goes first. */
enum status safetensors_read(const struct safetensors *file, const struct stored_tensor *tensor,
                             float *values, struct error *error)
{
    size_t size = tensor->type->size;
    TRY(read_at(file, file->data_start + tensor->offset, values, tensor->count * size, error));
    for (uint64_t i = tensor->count; i-- > 0;) {
        uint32_t bits = 0;
        memcpy(&bits, (const char *)values + i * size, size);
        values[i] = tensor->type->widen(bits);
        if (!isfinite(values[i]))
            return FAIL(error, STATUS_ARGUMENT, "%s: value %" PRIu64 " of %s is not finite",
                        file->path, i, tensor->name);
    }
    return STATUS_OK;
}
