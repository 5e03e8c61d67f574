/* The collectives that gradsum and every baseline have, and what each does to its buffers. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

enum op_kind {
    OP_ALLREDUCE,
    OP_REDUCE,
    OP_REDUCE_SCATTER,
    OP_BROADCAST,
    OP_ALLGATHER,
    OP_ALL_TO_ALL,
    OP_KIND_COUNT,
};

enum {
    OP_ROOT = 0,
    OP_MOST_TOGETHER = 2,
};

struct op_traits {
    bool sums;
    bool in_place;
    bool rooted;        /* only the root gets the sum, or gives what is copied */
    bool input_blocks;  /* the input has a block for each rank */
    bool output_blocks; /* the output has a block from each rank */
};

static inline struct op_traits op_traits_of(enum op_kind kind)
{
    /* clang-format off */
    static const struct op_traits table[OP_KIND_COUNT] = {
        /*                    sums   in place rooted blocks in, out */
        /* allreduce */      {true,  true,    false, false,     false},
        /* reduce */         {true,  false,   true,  false,     false},
        /* reduce-scatter */ {true,  false,   false, true,      false},
        /* broadcast */      {false, true,    true,  false,     false},
        /* allgather */      {false, false,   false, false,     true},
        /* all-to-all */     {false, false,   false, true,      true},
    };
    /* clang-format on */
    return table[kind];
}

/* The number of blocks in the larger of its buffers. */
static inline uint64_t op_blocks(enum op_kind kind, int ranks)
{
    struct op_traits traits = op_traits_of(kind);
    return traits.input_blocks || traits.output_blocks ? (uint64_t)ranks : 1;
}

/* Every rank gives both buffers, and a library may use either as scratch. */
struct op_call {
    enum op_kind kind;
    void *input, *output;
    uint64_t count; /* of one block */
};
