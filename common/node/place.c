#include "common/node/place.h"

#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/base/resources.h"

void place_find(struct place *place)
{
    *place = (struct place){.host = "unknown", .cpu_count = (uint32_t)usable_cores()};
    gethostname(place->host, sizeof place->host - 1);

    FILE *file = fopen("/proc/sys/kernel/random/boot_id", "re");
    if (!file || fscanf(file, "%63s", place->boot_id) != 1)
        memcpy(place->boot_id, place->host, sizeof place->host);
    if (file)
        fclose(file);

    struct stat namespace = {0};
    stat("/proc/self/ns/net", &namespace);
    snprintf(place->network, sizeof place->network, "%s/%ju", place->boot_id,
             (uintmax_t) namespace.st_ino);
}
