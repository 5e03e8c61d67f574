/* Tokenizers as users have them: a vocab.txt, a tokenizer.json, a corpus, a model's folder or its
 * name on the Hugging Face hub. Whatever the result of loading one, the vocabulary must be freed.
 * Notices go to stderr. */
#pragma once

#include "worker/apps/bert/data/tokenizer/files.h"
#include "worker/apps/bert/text/guess.h"

static inline enum letter_case case_asked(bool cased, bool uncased)
{
    return cased ? CASE_CASED : uncased ? CASE_UNCASED : CASE_EITHER;
}

/* ---- choose.c ---- */

/* What --vocab means. Fails if the tokenizer's case is not the one asked for. */
enum status tokenizer_choose(struct vocabulary *vocabulary, const char *given,
                             enum letter_case asked, struct error *error);

/* ---- load.c ---- */

/* The tokenizer that AutoTokenizer would make of the folder. If that has only a vocab.txt, the
 * tokens decide the case, and `fallback` does where they allow either. */
enum status tokenizer_load(struct vocabulary *vocabulary, const char *folder,
                           enum letter_case fallback, struct error *error);

/* The same for one file, whatever lies beside it. A name that ends in .json is a tokenizer.json. */
enum status tokenizer_load_file(struct vocabulary *vocabulary, const char *path,
                                enum letter_case fallback, struct error *error);

/* The name of a file in the folder that says more of its tokenizer than vocab.txt does, or NULL. */
const char *tokenizer_settings_in(const char *folder);

/* ---- compare.c ---- */

/* Fails, saying how they differ, unless both give the same ids to every text that has no other
 * traits than these. */
enum status tokenizer_compare(const struct vocabulary *model, const struct vocabulary *corpus,
                              unsigned traits, struct error *error);

/* The first id at which a text could meet different pieces, or TRIE_NONE. */
uint32_t tokenizer_first_difference(const struct vocabulary *a, const struct vocabulary *b);

/* ---- save.c ---- */

/* Saves what AutoTokenizer needs beside vocab.txt. */
enum status tokenizer_save(const char *folder, const struct vocabulary *vocabulary, int max_length,
                           struct error *error);

/* ---- locate.c ---- */

/* `given` is a folder, a tokenizer.json that stands for its folder, or a name on the hub, whose
 * files are then downloaded to Hugging Face's cache. */
enum status model_locate(char folder[PATH_MAX], const char *given, bool with_weights,
                         struct error *error);

/* Whether it is no path here, and has the form of a name on the hub. */
bool is_hub_name(const char *given);

/* If `path` ends in this name, gives the folder that it lies in. */
bool folder_of(char folder[PATH_MAX], const char *path, const char *name);
