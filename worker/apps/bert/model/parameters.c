/* Parameters by name, and their first values. */
#include <stdlib.h>
#include <string.h>

#include "worker/apps/bert/model/internal.h"

int bert_model_parameter_count(const struct bert_model *model)
{
    return model->net.store.parameter_count;
}

const struct bert_parameter *bert_model_parameter(const struct bert_model *model, int index)
{
    return &model->net.store.parameters[index].public;
}

static enum status find(const struct store *store, const char *name, uint64_t count,
                        uint64_t *offset, struct error *error)
{
    for (int i = 0; i < store->parameter_count; i++) {
        const struct parameter *parameter = &store->parameters[i];
        if (strcmp(parameter->public.name, name) != 0)
            continue;
        if (parameter->public.count != count)
            return FAIL(error, STATUS_ARGUMENT, "the parameter \"%s\" has %llu values, not %llu",
                        name, (unsigned long long)parameter->public.count,
                        (unsigned long long)count);
        *offset = parameter->offset;
        return STATUS_OK;
    }
    return FAIL(error, STATUS_ARGUMENT, "the model has no parameter called \"%s\"", name);
}

uint64_t bert_model_value_count(const struct bert_model *model)
{
    return model->net.store.value_count;
}

enum status bert_model_read_values(struct bert_model *model, enum bert_plane plane, uint64_t first,
                                   float *values, uint64_t count, struct error *error)
{
    const struct network *net = &model->net;
    return net->ops->download(net->backend, values, net->store.planes[plane] + first,
                              count * sizeof *values, error);
}

enum status bert_model_read(struct bert_model *model, const char *name, enum bert_plane plane,
                            float *values, uint64_t count, struct error *error)
{
    uint64_t offset;
    TRY(find(&model->net.store, name, count, &offset, error));
    return bert_model_read_values(model, plane, offset, values, count, error);
}

static void put(const struct network *net, enum bert_plane plane, uint64_t offset,
                const float *values, uint64_t count)
{
    float *place = net->store.planes[plane] + offset;
    net->ops->upload(net->backend, place, values, count * sizeof *values);
    if (plane == BERT_WEIGHTS)
        net->ops->narrow(net->backend, store_working(&net->store, offset), place,
                         round_up(count, 8));
}

enum status bert_model_write_values(struct bert_model *model, enum bert_plane plane, uint64_t first,
                                    const float *values, uint64_t count, struct error *error)
{
    const struct network *net = &model->net;
    put(net, plane, first, values, count);
    return net->ops->check(net->backend, error);
}

enum status bert_model_write(struct bert_model *model, const char *name, enum bert_plane plane,
                             const float *values, uint64_t count, struct error *error)
{
    uint64_t offset;
    TRY(find(&model->net.store, name, count, &offset, error));
    return bert_model_write_values(model, plane, offset, values, count, error);
}

void bert_model_clear_padding(const struct bert_model *model, uint64_t first, float *values,
                              uint64_t count)
{
    const struct store *store = &model->net.store;
    for (int i = 0; i < store->parameter_count; i++) {
        const struct parameter *parameter = &store->parameters[i];
        uint64_t next = i + 1 < store->parameter_count ? parameter[1].offset : store->value_count;
        uint64_t end = min_u64(next, first + count);
        for (uint64_t at = max_u64(parameter->offset + parameter->public.count, first); at < end;
             at++)
            values[at - first] = 0;
    }
}

/* A sum of four uniform numbers: a bell of deviation 1, cut off at 3.5 as BERT's truncated normal
 * is at 2. It needs no logarithm, whose last bit could differ from rank to rank. */
static float bell(uint64_t bits)
{
    int32_t sum = 0;
    for (int shift = 0; shift < 64; shift += 16)
        sum += (int32_t)((bits >> shift) & 0xffff);
    return (float)(sum - 2 * 0xffff) * (1.7320508F / 65536);
}

static void draw(const struct parameter *parameter, uint64_t key, float deviation, uint64_t start,
                 float *values, uint64_t count)
{
    for (uint64_t i = 0; i < count; i++)
        values[i] = parameter->role == ROLE_MATRIX ? deviation * bell(random_at(key, start + i))
                                                   : (float)(parameter->role == ROLE_GAIN);
}

enum status bert_model_initialize(struct bert_model *model, uint64_t seed, struct error *error)
{
    const struct network *net = &model->net;
    const uint64_t piece = MIB;
    float *values = malloc(piece * sizeof *values);
    if (!values)
        return FAIL_MEMORY(error, "the first weights");
    for (int i = 0; i < net->store.parameter_count; i++) {
        const struct parameter *parameter = &net->store.parameters[i];
        uint64_t key = random_at(random_key(seed, RANDOM_WEIGHTS), i);
        for (uint64_t start = 0; start < parameter->public.count; start += piece) {
            uint64_t count = min_u64(piece, parameter->public.count - start);
            draw(parameter, key, (float)net->config.initializer_range, start, values, count);
            put(net, BERT_WEIGHTS, parameter->offset + start, values, count);
        }
    }
    free(values);
    return net->ops->check(net->backend, error);
}
