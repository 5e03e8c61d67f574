/* A checkpoint's state.json: all that it holds besides tensors, and the checksums of every file.
 * docs/reference/formats.md gives the format. */
#pragma once

#include "worker/apps/bert/model/model.h"
#include "worker/apps/bert/train/position.h"

#define FIRST_MOMENTS_FILE "first-moments.safetensors"
#define SECOND_MOMENTS_FILE "second-moments.safetensors"

struct checkpoint_state {
    struct position position;
    struct bert_optimizer_state optimizer;
    uint64_t vocabulary_digest, corpus_digest;
    uint64_t shared_digest; /* in a rank's own state, of the job's weights then; or else 0 */
    char recipe[1024];      /* from options_describe_recipe() */
};

/* The folder's other files are complete. */
enum status state_write(const char *folder, const struct checkpoint_state *state,
                        struct error *error);

/* Checks every file too. Fails with STATUS_MISMATCH if, and only if, the checkpoint is damaged. */
enum status state_read(const char *folder, struct checkpoint_state *state, struct error *error);
