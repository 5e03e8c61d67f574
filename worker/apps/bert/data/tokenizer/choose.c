/* What --vocab names. A vocab.txt or a tokenizer.json that lies in a model's or a corpus's folder
 * gets that folder's settings. */
#include <inttypes.h>
#include <unistd.h>

#include "worker/apps/bert/data/corpus.h"
#include "worker/apps/bert/data/tokenizer/tokenizer.h"

static enum status load_folder(struct vocabulary *vocabulary, const char *folder,
                               enum letter_case asked, struct error *error)
{
    if (!corpus_exists(folder))
        return tokenizer_load(vocabulary, folder, asked, error);
    char path[PATH_MAX];
    TRY(path_join(path, folder, CORPUS_VOCABULARY, error));
    TRY(vocabulary_read(vocabulary, path, error));
    return corpus_read_settings(folder, vocabulary, error);
}

/* Transformers would not see an edit to vocab.txt, and we must not drop one. */
static enum status check_not_overruled(const struct vocabulary *loaded, const char *path,
                                       struct error *error)
{
    struct vocabulary named;
    enum status status = vocabulary_read(&named, path, error);
    uint32_t id = status ? TRIE_NONE : tokenizer_first_difference(&named, loaded);
    vocabulary_free(&named);
    if (id != TRIE_NONE)
        return FAIL(error, STATUS_MISMATCH,
                    "%s, line %" PRIu32 ": the " PIPELINE_FILE " beside it differs from here on, "
                    "and Transformers reads only that; remove the one that is out of date",
                    path, id + 1);
    return status;
}

static enum status load(struct vocabulary *vocabulary, const char *given, enum letter_case asked,
                        struct error *error)
{
    char folder[PATH_MAX];
    if (is_hub_name(given) || folder_has(given, ".")) {
        TRY(model_locate(folder, given, false, error));
        return load_folder(vocabulary, folder, asked, error);
    }
    if (access(given, F_OK) != 0)
        return tokenizer_load_file(vocabulary, given, asked, error);
    if (folder_of(folder, given, PIPELINE_FILE) && folder_has(folder, SETTINGS_FILE))
        return tokenizer_load(vocabulary, folder, asked, error);
    if (!folder_of(folder, given, VOCABULARY_FILE) ||
        !(corpus_exists(folder) || tokenizer_settings_in(folder)))
        return tokenizer_load_file(vocabulary, given, asked, error);
    TRY(load_folder(vocabulary, folder, asked, error));
    return folder_has(folder, PIPELINE_FILE) ? check_not_overruled(vocabulary, given, error)
                                             : STATUS_OK;
}

enum status tokenizer_choose(struct vocabulary *vocabulary, const char *given,
                             enum letter_case asked, struct error *error)
{
    *vocabulary = (struct vocabulary){0};
    TRY(load(vocabulary, given, asked, error));
    bool cased = vocabulary->normalizer.cased;
    if (asked == (cased ? CASE_UNCASED : CASE_CASED))
        return FAIL(error, STATUS_ARGUMENT,
                    "%s is %s, going by its folder's settings or else its tokens; leave out %s",
                    given, cased ? "cased" : "uncased", cased ? "--uncased" : "--cased");
    vocabulary_warn(vocabulary, given, cased);
    return STATUS_OK;
}
