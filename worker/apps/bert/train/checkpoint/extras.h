/* Training state besides the model and its optimizer, such as an outer optimizer's momentum. Its
 * arrays are in host memory, and outlast a regrouping. Their users keep them as of the last whole
 * step, since they may be saved after any failure. */
#pragma once

#include "worker/apps/bert/model/model.h"

#define EXTRAS_FILE "extras.safetensors"

enum {
    MOST_EXTRAS = 8
};

enum extra_scope {
    EXTRA_SHARED, /* equal on all ranks: it is in the checkpoint, and newcomers get rank 0's */
    EXTRA_OWN,    /* each rank saves its own (see own_state.h), and a newcomer's are zeros */
};

struct extra {
    const char *name;
    enum extra_scope scope;
    float *values; /* all finite */
    uint64_t count;
    bool is_restored; /* from a checkpoint or from rank 0 */
};

struct extras {
    struct extra arrays[MOST_EXTRAS];
    int count;

    /* NULL unless the model and its optimizer differ between ranks. It then has the job's weights.
     */
    const struct extra *anchor;
};

/* The array of this name, which the first call fills with zeros. Every rank makes the same calls,
 * before the run is given a state to start from. `name` is kept. */
enum status extras_take(struct extras *extras, const char *name, uint64_t count,
                        enum extra_scope scope, struct extra **extra, struct error *error);

void extras_free(struct extras *extras);

bool extras_have(const struct extras *extras, enum extra_scope scope);

/* Writes the arrays of one scope as EXTRAS_FILE, if there are any. */
enum status extras_save(const struct extras *extras, enum extra_scope scope, const char *folder,
                        struct error *error);

/* An array that the folder lacks, or has at another size, is left as it is. */
enum status extras_load(struct extras *extras, enum extra_scope scope, const char *folder,
                        struct error *error);

/* Of the shared arrays. */
uint64_t extras_digest(const struct extras *extras);
