/* Makes batches on a thread of its own, ahead of the step that needs them. A batch is the same
 * whether it was expected or not. One thread at a time may call. */
#pragma once

#include "worker/apps/bert/data/sampler.h"

struct loader;

/* The sampler must outlive the loader. No range may hold more than `limits->sequences` samples. */
enum status loader_open(const struct sampler *sampler, const struct bert_limits *limits,
                        struct loader **loader, struct error *error);

/* Also takes NULL. */
void loader_close(struct loader *loader);

/* Says that `range` will be taken after those already expected. Any number may be; the next few are
 * kept ready. */
void loader_expect(struct loader *loader, struct sample_range range);

/* The batch is the loader's, and lasts until the next take. Ranges that were expected before this
 * one are forgotten, and one that was not expected is made on the spot. */
enum status loader_take(struct loader *loader, struct sample_range range,
                        const struct bert_batch **batch, struct error *error);
