/* Cuts lines into the words of any tokenizer. A splitter belongs to one thread. */
#pragma once

#include "worker/apps/bert/text/added/matcher.h"

struct splitter {
    struct scanner scanner;
    struct matcher *matcher; /* takes over if there are other added tokens than the special five */
};

/* For BERT's usual tokenizer. Whatever the result, the splitter must be freed. */
enum status splitter_init(struct splitter *splitter, bool cased, struct error *error);
void splitter_free(struct splitter *splitter);

/* Sets a splitter to another tokenizer, unless it is so already. It may be zeroed. `added` must
 * outlive it, and is NULL for the five special tokens. */
enum status splitter_follow(struct splitter *splitter, struct normalizer normalizer,
                            const struct added_tokens *added, struct error *error);

/* The line must outlive the calls to splitter_next() that follow. False if memory runs out. */
bool splitter_start(struct splitter *splitter, const struct line *line);

/* False at the end of the line. */
static inline bool splitter_next(struct splitter *splitter, struct word *word)
{
    return splitter->matcher ? matcher_next(splitter->matcher, word)
                             : scanner_next(&splitter->scanner, word);
}
