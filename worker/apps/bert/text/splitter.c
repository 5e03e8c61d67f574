#include "worker/apps/bert/text/splitter.h"

#include <string.h>

enum status splitter_init(struct splitter *splitter, bool cased, struct error *error)
{
    splitter->matcher = NULL;
    return scanner_init(&splitter->scanner, normalizer_usual(cased), error);
}

void splitter_free(struct splitter *splitter)
{
    scanner_free(&splitter->scanner);
    matcher_free(splitter->matcher);
}

enum status splitter_follow(struct splitter *splitter, struct normalizer normalizer,
                            const struct added_tokens *added, struct error *error)
{
    struct scanner *scanner = &splitter->scanner;
    if (!scanner->known || memcmp(&scanner->normalizer, &normalizer, sizeof normalizer) != 0) {
        splitter_free(splitter);
        splitter->matcher = NULL;
        TRY(scanner_init(scanner, normalizer, error));
    }
    if (splitter->matcher || !added || added->usual)
        return STATUS_OK;
    return matcher_create(&splitter->matcher, scanner, added, error);
}

bool splitter_start(struct splitter *splitter, const struct line *line)
{
    scanner_start(&splitter->scanner, line);
    return !splitter->matcher || matcher_start(splitter->matcher, line);
}
