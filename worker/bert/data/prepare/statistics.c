#include "worker/bert/data/prepare/statistics.h"

#include <inttypes.h>
#include <stdio.h>

#include "common/base/log.h"

static double ratio(uint64_t part, uint64_t whole)
{
    return (double)part / (double)max_u64(whole, 1);
}

void statistics_print(const struct statistics *statistics)
{
    const struct statistics *s = statistics;
    printf("documents   %" PRIu64 " (%.1f%% have one sentence)\n", s->documents,
           100 * ratio(s->one_sentence_documents, s->documents));
    printf("sentences   %" PRIu64 " (%.1f a document, %.1f a line)\n", s->sentences,
           ratio(s->sentences, s->documents), ratio(s->sentences, s->lines));
    printf("tokens      %" PRIu64 " (%.1f a sentence, %.2f a word)\n", s->tokens,
           ratio(s->tokens, s->sentences), ratio(s->tokens, s->words));
    printf("unknown     %" PRIu64 " (%.2f%% of words)\n", s->unknown_words,
           100 * ratio(s->unknown_words, s->words));
}

static void warn_of_layout(const struct statistics *s)
{
    if (ratio(s->json_lines, s->lines) > 0.9)
        log_warning("warning: the input looks like JSON Lines, and its keys and braces were taken "
                    "as text; extract the text first, for example with 'jq -r .text'");
    if (s->documents == 1)
        log_warning("warning: the text is one document, with no blank line between its parts; the "
                    "next-sentence task works best with a blank line after each document");
    else if (ratio(s->one_sentence_documents, s->documents) > 0.9)
        log_warning("warning: %.0f%% of documents have one sentence. Is the text double-spaced? A "
                    "blank line ends a document, so remove those between sentences",
                    100 * ratio(s->one_sentence_documents, s->documents));
}

void statistics_warn(const struct statistics *statistics, bool cased, bool learnt)
{
    warn_of_layout(statistics);
    double unknown = ratio(statistics->unknown_words, statistics->words);
    if (unknown > 0.02)
        log_warning("warning: %.1f%% of words are unknown to the vocabulary; %s", 100 * unknown,
                    learnt  ? "raise --vocab-size"
                    : cased ? "if it is an uncased one drop --cased, or learn one with --vocab-size"
                            : "if it is a cased one add --cased, or learn one with --vocab-size");
    double altered = ratio(statistics->altered_words, statistics->words);
    if (altered > 0.05)
        log_warning("warning: lower-casing stripped accents from %.0f%% of words or took their "
                    "letters apart, which harms languages such as Turkish and Korean; --cased "
                    "leaves the text as it is",
                    100 * altered);
}
