/* Whether a model's folder turns text into the ids that a corpus holds. */
#include "common/base/log.h"
#include "worker/apps/bert/data/tokenizer/tokenizer.h"
#include "worker/apps/bert/hub/import.h"

enum status import_tokenizer(const char *folder, struct corpus *corpus, struct error *error)
{
    struct vocabulary *theirs = &corpus->inherited;
    vocabulary_free(theirs);
    TRY(tokenizer_load(theirs, folder, corpus->cased ? CASE_CASED : CASE_UNCASED, error));
    if (!tokenizer_settings_in(folder))
        log_warning("note: without %s/" SETTINGS_FILE ", the model is taken to be %s", folder,
                    theirs->normalizer.cased ? "cased" : "uncased");
    if (tokenizer_compare(theirs, &corpus->vocabulary, corpus->traits, error) != STATUS_OK) {
        error_prefix(error,
                     "%s was not prepared for this model; prepare the text with --vocab %s: ",
                     corpus->folder, folder);
        return error->status;
    }
    return STATUS_OK;
}

/* The corpus's own tokenizer gives the same ids, so damage here is no reason to lose a run. */
void import_inherited_tokenizer(const char *folder, struct corpus *corpus)
{
    struct error error;
    if (!folder_has(folder, PIPELINE_FILE) && vocabulary_is_plain(&corpus->vocabulary))
        return;
    if (import_tokenizer(folder, corpus, &error) == STATUS_OK)
        return;
    log_warning("warning: the tokenizer in %s is damaged or changed, so that of %s will be saved",
                folder, corpus->folder);
    vocabulary_free(&corpus->inherited);
    corpus->inherited = (struct vocabulary){0};
}
