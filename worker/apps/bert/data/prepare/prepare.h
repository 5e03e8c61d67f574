/* Turns text files into a corpus, in bounded memory. It prints statistics to stdout, and progress
 * and warnings to stderr. */
#pragma once

#include "worker/apps/bert/data/prepare/options.h"

enum status prepare_corpus(const struct prepare_options *options, struct error *error);
