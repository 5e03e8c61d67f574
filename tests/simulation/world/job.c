#include "tests/simulation/world/job.h"

#include <math.h>
#include <stdio.h>

struct job job;

double path_cut_until(const struct host *one, const struct host *other)
{
    if (one == other)
        return 0;
    if (one->is_split_off != other->is_split_off && now() < job.split_until)
        return job.split_until;
    return fmax(fmax(one->cut_until, other->is_server ? one->cut_from_servers_until : 0),
                fmax(other->cut_until, one->is_server ? other->cut_from_servers_until : 0));
}

void place_find(struct place *place)
{
    *place = (struct place){.cpu_count = 1};
    snprintf(place->host, sizeof place->host, "%s", job.running->name);
    snprintf(place->boot_id, sizeof place->boot_id, "%s", job.running->name);
    snprintf(place->network, sizeof place->network, "%s", job.running->name);
}
