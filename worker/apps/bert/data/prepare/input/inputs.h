/* The files that `prepare` reads, in order. */
#pragma once

#include "worker/apps/bert/data/prepare/input/input_file.h"
#include "worker/apps/bert/data/prepare/options.h"

/* Lists the files named and those in the folders named, and checks how each starts. Whatever the
 * result, the list must be freed. */
enum status inputs_list(struct inputs *inputs, const struct prepare_options *options,
                        struct error *error);
void inputs_free(struct inputs *inputs);

/* Puts a copy in `folder` in the place of each pipe, so that all can be read twice. */
enum status inputs_copy_pipes(struct inputs *inputs, const struct prepare_options *options,
                              const char *folder, struct error *error);

/* Their bytes in all, or 0 if that is not known. */
uint64_t inputs_size(const struct inputs *inputs);
