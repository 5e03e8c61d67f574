#include "common/settings/nccl_list.h"

#include <stdlib.h>
#include <string.h>

static bool item_takes(const char *item, bool is_exact, const char *name, int port)
{
    size_t length = strcspn(item, ":,");
    long wanted_port = item[length] == ':' && port ? strtol(item + length + 1, NULL, 10) : 0;
    return length > 0 && strncmp(item, name, length) == 0 && (!is_exact || !name[length]) &&
           (wanted_port == 0 || wanted_port == port);
}

bool nccl_list_takes(const char *list, const char *name, int port)
{
    bool excludes = list[0] == '^' || !list[0];
    list += list[0] == '^';
    bool is_exact = list[0] == '=';
    for (list += is_exact; *(list += strspn(list, ", ")); list += strcspn(list, ",")) {
        if (item_takes(list, is_exact, name, port))
            return !excludes;
    }
    return excludes;
}
