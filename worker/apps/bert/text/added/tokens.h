/* A tokenizer's added tokens, which are found in the text before it is cut into words. The five
 * special tokens are among them. Once finished they do not change, and any thread may use them. */
#pragma once

#include "worker/apps/bert/text/trie.h"
#include "worker/apps/bert/text/words.h"

enum {
    ADDED_MAX_COUNT = 1 << 20,
    ADDED_MAX_BYTES = WORD_MAX_BYTES, /* of a token */
    NORMAL_GROWTH = 3,                /* normalising makes a text at most so many times as long */
};

/* The fields are those of Hugging Face's AddedToken. */
struct added_token {
    char *content;
    uint32_t id;
    bool single_word;    /* it does not match next to a letter, a digit or _ */
    bool lstrip, rstrip; /* it takes the white space on that side */
    bool normalized;     /* it is sought in the normalised text, after the others */
    bool special;        /* this changes no id */
};

/* Starts zeroed. */
struct added_tokens {
    struct added_token *tokens; /* in the order of their ids, once finished */
    size_t count, capacity;
    bool usual;           /* they find what BERT's five special tokens do, and no more */
    struct trie tries[2]; /* by `normalized` */
};

/* Copies `content` into the token. */
enum status added_append(struct added_tokens *added, const char *content, struct added_token token,
                         struct error *error);
enum status added_finish(struct added_tokens *added, struct normalizer normalizer,
                         struct error *error);
void added_free(struct added_tokens *added);

/* Whether it is one of the five special tokens, with any flags. */
bool added_is_berts(const struct added_token *token);

/* The flags that decide where it matches, as bits. */
unsigned added_flags(const struct added_token *token);

/* Writes one character as it stands in the text where normalised tokens are sought, and returns
 * the size. Up to sizeof(struct character) bytes are overwritten. */
size_t added_normalise(char *normal, int32_t code, const struct character *character);
