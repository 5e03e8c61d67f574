/* Reads a tokenizer's folder as AutoTokenizer does in Transformers 5. */
#include <fnmatch.h>
#include <string.h>

#include "common/base/log.h"
#include "worker/apps/bert/data/tokenizer/pipeline.h"
#include "worker/apps/bert/data/tokenizer/sources.h"
#include "worker/apps/bert/data/tokenizer/tokenizer.h"

#define CLASS "tokenizer_class"

static const struct fixed_key fixed_settings[] = {
    {"do_basic_tokenize", "[true]", "text is always cut into words first"},
    {"never_split", "[null, []]", "only added tokens are kept whole"},
    {"split_special_tokens", "[false]", "special tokens are always kept whole"},
    {"init_inputs", "[[]]", "a tokenizer takes no further arguments"},
};

static const char other_settings[] =
    /* Those that are read. */
    CLASS
    " do_lower_case strip_accents tokenize_chinese_chars added_tokens_decoder *_token "
    "additional_special_tokens extra_special_tokens model_specific_special_tokens "
    /* Where it was loaded from. */
    "name name_or_path special_tokens_map_file tokenizer_file full_tokenizer_file vocab_file "
    "backend is_local local_files_only cache_dir use_fast revision "
    /* How batches are shaped, and how ids become text again. */
    "model_max_length max_len max_length stride truncation truncation_side truncation_strategy "
    "padding padding_side pad_to_multiple_of pad_token_type_id model_input_names return_tensors "
    "add_prefix_space clean_up_tokenization_spaces chat_template processor_class";

/* Transformers saves any argument that it was given. It reads only these, or another class does. */
static const char suspect_settings[] =
    "auto_map *tokenizer* *_file merges vocab post_processor *mistral* do_*";

const char *tokenizer_settings_in(const char *folder)
{
    static const char *const names[] = {SETTINGS_FILE, PIPELINE_FILE, ADDED_TOKENS_FILE,
                                        SPECIAL_TOKENS_FILE};
    for (size_t i = 0; i < COUNT_OF(names); i++)
        if (folder_has(folder, names[i]))
            return names[i];
    return NULL;
}

static enum status read_if_there(struct document *document, const char *folder, const char *name,
                                 struct error *error)
{
    char path[PATH_MAX];
    TRY(path_join(path, folder, name, error));
    return folder_has(folder, name) ? document_read(document, path, PIPELINE_MAX_BYTES, error)
                                    : STATUS_OK;
}

static enum status read_sources(struct sources *sources, const char *folder, struct error *error)
{
    TRY(read_if_there(&sources->config, folder, CONFIG_FILE, error));
    TRY(read_if_there(&sources->settings, folder, SETTINGS_FILE, error));
    TRY(read_if_there(&sources->pipeline, folder, PIPELINE_FILE, error));
    TRY(read_if_there(&sources->added, folder, ADDED_TOKENS_FILE, error));
    return read_if_there(&sources->special, folder, SPECIAL_TOKENS_FILE, error);
}

static void free_sources(struct sources *sources)
{
    document_free(&sources->config);
    document_free(&sources->settings);
    document_free(&sources->pipeline);
    document_free(&sources->added);
    document_free(&sources->special);
}

/* The settings name the class, or else the config does, or else it goes by the type of model. */
static enum status choose_class(struct sources *sources, struct error *error)
{
    static const struct fixed_key type = {"model_type", "[\"bert\", \"distilbert\", \"electra\"]",
                                          "only BERT's tokenizer is implemented"};
    const struct document *settings = &sources->settings, *config = &sources->config;
    const struct document *chooser =
        json_is_string(document_get(settings, CLASS)) ? settings : config;
    const char *name = json_string_value(document_get(chooser, CLASS));
    if (!name) {
        sources->as_it_is = sources->pipeline.root && !document_get(config, "model_type") &&
                            !document_get(settings, "do_lower_case");
        return document_check_fixed(config, &type, 1, error);
    }
    sources->as_it_is =
        fnmatch("@(PreTrainedTokenizerFast|TokenizersBackend)", name, FNM_EXTMATCH) == 0;
    if (sources->as_it_is && !sources->pipeline.root)
        return document_refuse(chooser, CLASS, "that needs a " PIPELINE_FILE, error);
    if (!sources->as_it_is &&
        fnmatch("@(Bert|DistilBert|Electra)Tokenizer?(Fast)", name, FNM_EXTMATCH) != 0)
        return document_refuse(chooser, CLASS, "only BERT's tokenizer is implemented", error);
    return STATUS_OK;
}

static enum status guess_normalizer(struct vocabulary *vocabulary, enum letter_case fallback,
                                    struct error *error)
{
    struct guess guess;
    TRY(vocabulary_guess(vocabulary, &guess, error));
    bool cased = (guess.letter_case == CASE_EITHER ? fallback : guess.letter_case) == CASE_CASED;
    vocabulary->normalizer = normalizer_usual(cased);
    vocabulary->normalizer.keeps_accents |= guess.keeps_accents;
    return STATUS_OK;
}

/* The normalizer so far is that of tokenizer.json, or else a guess. Where the settings are silent,
 * Transformers would lower-case the text for a cased model. */
static enum status apply_settings(struct vocabulary *vocabulary, const struct sources *sources,
                                  const char *folder, struct error *error)
{
    struct normalizer found = vocabulary->normalizer, *set = &vocabulary->normalizer;
    TRY(normalizer_read(set, &sources->settings, "do_lower_case", "strip_accents",
                        "tokenize_chinese_chars", error));
    if (found.cased && !document_get(&sources->settings, "do_lower_case"))
        return FAIL(error, STATUS_ARGUMENT,
                    "%s/%s is cased, but Transformers lower-cases the text unless told not to; "
                    "set do_lower_case in %s/" SETTINGS_FILE,
                    folder, sources->pipeline.root ? PIPELINE_FILE : VOCABULARY_FILE, folder);
    if (sources->pipeline.root && memcmp(&found, set, sizeof found) != 0)
        log_warning("note: as in Transformers, the normalizer of %s gives way to " SETTINGS_FILE
                    " and BertTokenizer's defaults",
                    sources->pipeline.path);
    return STATUS_OK;
}

static enum status read_plain(struct vocabulary *vocabulary, const char *path,
                              enum letter_case fallback, struct error *error)
{
    TRY(vocabulary_read(vocabulary, path, error));
    return guess_normalizer(vocabulary, fallback, error);
}

static enum status read_pieces(struct vocabulary *vocabulary, const struct sources *sources,
                               const char *folder, enum letter_case fallback, struct error *error)
{
    if (sources->pipeline.root)
        return pipeline_read(vocabulary, &sources->pipeline, error);
    if (!folder_has(folder, VOCABULARY_FILE))
        return FAIL(error, STATUS_ARGUMENT,
                    "%s has no " VOCABULARY_FILE " or " PIPELINE_FILE
                    "; add the one that the model was trained with",
                    folder);
    char path[PATH_MAX];
    TRY(path_join(path, folder, VOCABULARY_FILE, error));
    return read_plain(vocabulary, path, sources->settings.root ? CASE_EITHER : fallback, error);
}

static enum status interpret(struct vocabulary *vocabulary, struct sources *sources,
                             const char *folder, enum letter_case fallback, struct error *error)
{
    const struct document *settings = &sources->settings;
    size_t count = COUNT_OF(fixed_settings);
    TRY(choose_class(sources, error));
    TRY(document_check_fixed(settings, fixed_settings, count, error));
    TRY(document_check_known(settings, fixed_settings, count, other_settings, suspect_settings,
                             error));
    TRY(document_check_known(&sources->special, NULL, 0, "*_token *_special_tokens", "*", error));
    TRY(read_pieces(vocabulary, sources, folder, fallback, error));
    if (sources->as_it_is)
        TRY(pipeline_check_template(vocabulary, &sources->pipeline, error));
    else if (settings->root || sources->pipeline.root)
        TRY(apply_settings(vocabulary, sources, folder, error));
    return gather_added_tokens(vocabulary, sources, error);
}

enum status tokenizer_load(struct vocabulary *vocabulary, const char *folder,
                           enum letter_case fallback, struct error *error)
{
    *vocabulary = (struct vocabulary){0};
    struct sources sources = {0};
    enum status status = read_sources(&sources, folder, error);
    if (!status)
        status = interpret(vocabulary, &sources, folder, fallback, error);
    free_sources(&sources);
    return status;
}

enum status tokenizer_load_file(struct vocabulary *vocabulary, const char *path,
                                enum letter_case fallback, struct error *error)
{
    *vocabulary = (struct vocabulary){0};
    if (fnmatch("*.json", path, FNM_CASEFOLD) != 0)
        return read_plain(vocabulary, path, fallback, error);
    struct sources sources = {0};
    enum status status = document_read(&sources.pipeline, path, PIPELINE_MAX_BYTES, error);
    if (!status)
        status = interpret(vocabulary, &sources, path, fallback, error);
    free_sources(&sources);
    return status;
}
