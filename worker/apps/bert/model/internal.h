/* What a model consists of, for the files that implement model.h. */
#pragma once

#include "worker/apps/bert/model/graphs.h"
#include "worker/apps/bert/model/layers/layers.h"

struct encoder_layer {
    struct attention attention;
    struct feed_forward feed_forward;
};

struct bert_model {
    struct network net;
    struct bert_limits limits;
    struct input_buffers input_buffers;
    struct graphs graphs; /* two for each encoder layer: forward and backward */

    struct embeddings embeddings;
    struct encoder_layer *layers;
    struct masked_lm masked_lm;
    struct next_sentence next_sentence;

    struct bert_bucket *buckets;
    int bucket_count;

    /* In the back end's memory. */
    struct slice *slices;
    float *slice_sums;
    int slice_count;
    float *backup_planes[BERT_PLANE_COUNT]; /* NULL for the gradients, or without backups */
    struct bert_optimizer_state *backup_state;
};

/* The optimizer's part in laying a model out, after the last parameter, and in starting it. */
void optimizer_declare(struct bert_model *model);
void optimizer_start(struct bert_model *model);
