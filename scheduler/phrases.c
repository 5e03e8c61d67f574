#include "scheduler/phrases.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

enum {
    MOST_LISTED = 12
};

void phrase_append(char *text, size_t size, const char *format, ...)
{
    size_t used = strlen(text);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text + used, size - used, format, arguments);
    va_end(arguments);
}

void rank_list_add(struct rank_list *list, uint32_t rank)
{
    if (list->count == 0)
        list->first = rank;
    if (list->count < MOST_LISTED)
        phrase_append(list->text, sizeof list->text, "%s%u", list->count ? ", " : "", rank);
    else if (list->count == MOST_LISTED)
        phrase_append(list->text, sizeof list->text, ", ...");
    list->count++;
}
