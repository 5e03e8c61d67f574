#include "worker/apps/bert/data/json_file.h"

#include <stdlib.h>
#include <string.h>

enum status file_save_json(const char *folder, const char *name, json_t *value, struct error *error)
{
    char *text = json_dumps(value, JSON_INDENT(2) | JSON_REAL_PRECISION(15));
    json_decref(value);
    if (!text)
        return FAIL_MEMORY(error, name);
    size_t length = strlen(text);
    text[length] = '\n';
    enum status status = file_save(folder, name, text, length + 1, error);
    free(text);
    return status;
}
