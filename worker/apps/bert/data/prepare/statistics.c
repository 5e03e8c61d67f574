#include "worker/apps/bert/data/prepare/statistics.h"

#include <inttypes.h>
#include <stdio.h>

#include "common/base/log.h"

static double ratio(uint64_t part, uint64_t whole)
{
    return (double)part / (double)max_u64(whole, 1);
}

void statistics_add(struct statistics *statistics, const struct text_counts *counts)
{
    struct text_counts *total = &statistics->text;
    total->lines += counts->lines;
    total->json_lines += counts->json_lines;
    total->words += counts->words;
    total->altered_words += counts->altered_words;
    total->unknown_words += counts->unknown_words;
}

void statistics_print(const struct statistics *statistics)
{
    const struct statistics *s = statistics;
    printf("files       %" PRIu64 " (%" PRIu64 " plain, %" PRIu64 " of records)\n", s->files,
           s->files - s->json_files, s->json_files);
    printf("documents   %" PRIu64 " (%.1f%% have one sentence)\n", s->documents,
           100 * ratio(s->one_sentence_documents, s->documents));
    printf("sentences   %" PRIu64 " (%.1f a document, %.1f a line)\n", s->sentences,
           ratio(s->sentences, s->documents), ratio(s->sentences, s->text.lines));
    printf("tokens      %" PRIu64 " (%.1f a sentence, %.2f a word)\n", s->tokens,
           ratio(s->tokens, s->sentences), ratio(s->tokens, s->text.words));
    printf("unknown     %" PRIu64 " (%.2f%% of words)\n", s->text.unknown_words,
           100 * ratio(s->text.unknown_words, s->text.words));
}

static void warn_of_files(const struct statistics *s)
{
    if (s->empty_files > 0)
        log_warning("warning: %s is empty (%" PRIu64 " of the files in all)", s->first_empty_file,
                    s->empty_files);
    if (s->json_files > 0 && s->json_files < s->files - s->empty_files)
        log_warning("warning: some files were read as records and others as plain text; make "
                    "sure that no README or the like is among them");
    if (ratio(s->text.json_lines, s->text.lines) > 0.9)
        log_warning("warning: the input looks like JSON Lines, and its keys and braces were taken "
                    "as text; name the field that holds the text with --text-field");
}

static void warn_of_layout(const struct statistics *s)
{
    bool mostly_single = ratio(s->one_sentence_documents, s->documents) > 0.9;
    if (mostly_single && s->json_files > 0)
        log_warning(
            "warning: most records hold one sentence, and each is a document; the next-sentence "
            "task works best with a whole text in each record");
    else if (s->documents == 1 && s->json_files == 0)
        log_warning("warning: the text is one document, with no blank line between its parts; the "
                    "next-sentence task works best with a blank line after each document");
    else if (mostly_single)
        log_warning("warning: %.0f%% of documents have one sentence. Is the text double-spaced? A "
                    "blank line ends a document, so remove those between sentences",
                    100 * ratio(s->one_sentence_documents, s->documents));
}

void statistics_warn(const struct statistics *statistics, bool learnt)
{
    warn_of_files(statistics);
    warn_of_layout(statistics);
    double unknown = ratio(statistics->text.unknown_words, statistics->text.words);
    if (unknown > 0.02)
        log_warning("warning: %.1f%% of words are unknown to the vocabulary; %s", 100 * unknown,
                    learnt ? "raise --vocab-size" : "learn one with --vocab-size");
    double altered = ratio(statistics->text.altered_words, statistics->text.words);
    if (altered > 0.05)
        log_warning("warning: lower-casing stripped accents from %.0f%% of words or took their "
                    "letters apart, which harms languages such as Turkish and Korean; %s",
                    100 * altered,
                    learnt ? "--cased leaves the text as it is"
                           : "a cased vocabulary leaves the text as it is");
}
