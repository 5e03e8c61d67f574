#include "scheduler/rates/links.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "scheduler/phrases.h"

/* Rates that differ by less are taken to be equal. */
static const double tolerance = 0.05;
static const double uneven = 0.6;

/* Where nothing could be measured. */
static const double assumed_rate = 1.25e8;

void links_free(struct links *links)
{
    for (struct link *link = links->newest, *older; link; link = older) {
        older = link->older;
        free(link);
    }
    free(links->seated);
    free(links->rates);
}

static enum status add_link(struct links *links, struct peer *peer, uint32_t machine,
                            struct error *error)
{
    size_t size = strlen(peer->join->link) + 1;
    if (!(peer->link = calloc(1, sizeof *peer->link + size)))
        return FAIL_MEMORY(error, "the links");
    memcpy(peer->link->name, peer->join->link, size);
    peer->link->machine = machine;
    peer->link->older = links->newest;
    links->newest = peer->link;
    return STATUS_OK;
}

/* A lone machine's servers all count as spare, since it has them only to use them. */
enum status links_attach(struct links *links, const struct membership *membership,
                         struct peer *peer, struct error *error)
{
    uint32_t machine = 1 + peer->join->node->number / membership->local_size;
    if (peer->link)
        return STATUS_OK;
    if (peer->join->is_server)
        machine = membership->machine_count > 1 ? membership_colocated(membership, peer->join) : 0;
    if (machine)
        peer->link = membership->nodes[(machine - 1) * membership->local_size]->link;
    for (struct link *link = links->newest; !peer->link && link; link = link->older) {
        if (!link->machine && strcmp(link->name, peer->join->link) == 0)
            (peer->link = link)->machine = machine;
    }
    return peer->link ? STATUS_OK : add_link(links, peer, machine, error);
}

enum status links_renumber(struct links *links, const struct membership *membership,
                           struct error *error)
{
    for (struct link *link = links->newest; link; link = link->older)
        link->machine = 0;
    for (uint32_t seat = 0; seat < membership_size(membership); seat++) {
        struct peer *peer = membership->nodes[seat];
        if (peer->join->is_server)
            peer->link = NULL;
        else if (peer->link)
            peer->link->machine = 1 + seat / membership->local_size;
    }
    for (uint32_t rank = 0; rank < membership_worker_count(membership); rank++)
        TRY(links_attach(links, membership, membership->nodes[rank], error));
    for (struct peer *server = membership->standing_by; server; server = server->older) {
        server->link = NULL;
        server->standby.awaits_gauge = false;
    }
    return STATUS_OK;
}

static enum status make_room(struct links *links, size_t most, struct error *error)
{
    free(links->seated);
    free(links->rates);
    links->count = 0;
    links->seated = calloc(most, sizeof(struct link *));
    links->rates = calloc(4 * most, sizeof *links->rates);
    if (!links->seated || !links->rates)
        return FAIL_MEMORY(error, "the links");
    links->planned_rates = links->rates + most;
    links->weights = links->planned_rates + most;
    links->trial_weights = links->weights + most;
    return STATUS_OK;
}

enum status links_seat(struct links *links, const struct membership *membership,
                       struct error *error)
{
    TRY(make_room(links, (size_t)membership->machine_count + membership->server_count, error));
    for (struct link *link = links->newest; link; link = link->older)
        link->node_count = link->server_count = 0;
    links->machine_count = membership->machine_count;
    links->is_one_host = membership_is_one_host(membership);
    for (uint32_t seat = 0; seat < membership_size(membership); seat++) {
        struct peer *peer = membership->nodes[seat];
        TRY(links_attach(links, membership, peer, error));
        if (peer->link->node_count++ == 0) {
            peer->link->first = peer;
            links->seated[peer->link->index = links->count++] = peer->link;
        }
        peer->link->server_count += peer->join->is_server;
    }
    links_even_out(links);
    return STATUS_OK;
}

static int compare_rates(const void *one, const void *other)
{
    uint64_t a = *(const uint64_t *)one, b = *(const uint64_t *)other;
    return (a > b) - (a < b);
}

/* The median, if the rate is close to that; else the same among the rates on its side of that. */
static double evened(double rate, const uint64_t *sorted, uint32_t count)
{
    for (uint32_t first = 0, end = count; first < end;) {
        uint32_t middle = (first + end) / 2;
        double median = (double)sorted[middle];
        double low = median / (1 + tolerance), high = median * (1 + tolerance);
        if (rate == 0 || (rate >= low && rate <= high))
            return median;
        while (first < end && rate > high && (double)sorted[first] <= high)
            first++;
        while (first < end && rate < low && (double)sorted[end - 1] >= low)
            end--;
    }
    return assumed_rate;
}

void links_even_out(struct links *links)
{
    uint32_t count = 0;
    for (uint32_t i = 0; i < links->count; i++) {
        if (links->seated[i]->rate > 0)
            links->rates[count++] = (uint64_t)ceil(links->seated[i]->rate);
    }
    qsort(links->rates, count, sizeof *links->rates, compare_rates);
    for (uint32_t i = 0; i < links->count; i++)
        links->seated[i]->rate = evened(ceil(links->seated[i]->rate), links->rates, count);
    for (uint32_t i = 0; i < links->count; i++)
        links->rates[i] = (uint64_t)links->seated[i]->rate;
}

struct cluster links_cluster(const struct links *links)
{
    return (struct cluster){links->machine_count, links->count - links->machine_count,
                            links->rates};
}

double links_plan(const struct links *links)
{
    struct cluster cluster = links_cluster(links), planned = cluster;
    planned.rates = links->planned_rates;
    shares_discount(&cluster, links->planned_rates);
    shares_weigh(&planned, links->trial_weights);
    return shares_time(&cluster, links->trial_weights);
}

struct rate_words describe_rate(double bytes_per_second)
{
    struct rate_words words;
    double megabits = bytes_per_second * 8e-6;
    bool is_fast = megabits >= 999.5;
    snprintf(words.text, sizeof words.text, "%.3g %cbit/s", is_fast ? megabits / 1000 : megabits,
             is_fast ? 'G' : 'M');
    return words;
}

double links_fastest_machine(const struct links *links)
{
    double fastest = 0;
    for (uint32_t i = 0; i < links->machine_count; i++)
        fastest = fmax(fastest, links->seated[i]->rate);
    return fastest;
}

bool links_are_uneven(const struct links *links)
{
    double fastest = links_fastest_machine(links);
    for (uint32_t i = 0; i < links->count; i++) {
        if (links->seated[i]->rate < uneven * fastest)
            return true;
    }
    return false;
}

/* No server helps once the slowest machine's link is full with its own tensor. */
static const struct link *find_limit(const struct links *links, double fastest)
{
    struct cluster cluster = links_cluster(links);
    bool servers_matter = shares_bound(&cluster) * (double)cluster_slowest_machine(&cluster) > 1.01;
    const struct link *limit = NULL;
    for (uint32_t i = 0; i < links->count; i++) {
        bool counts = i < links->machine_count || (servers_matter && links->weights[i] > 0);
        if (counts &&
            links->seated[i]->rate < (limit ? limit->rate : fastest / (1 + 2 * tolerance)))
            limit = links->seated[i];
    }
    return limit;
}

const struct link *links_describe_limit(const struct links *links, char text[LIMIT_SIZE])
{
    double fastest = links_fastest_machine(links);
    const struct link *limit = find_limit(links, fastest), *idle = NULL;
    uint32_t idle_count = 0;
    for (uint32_t i = links->machine_count; i < links->count; i++) {
        if (links->weights[i] == 0 && idle_count++ == 0)
            idle = links->seated[i];
    }
    text[0] = '\0';
    if (limit)
        phrase_append(text, LIMIT_SIZE,
                      "%s limits the job, with a link of %s where the fastest worker has %s",
                      limit->first->label, describe_rate(limit->rate).text,
                      describe_rate(fastest).text);
    if (idle)
        phrase_append(text, LIMIT_SIZE,
                      "%s%s gets no share, since its link of %s would gain nothing",
                      limit ? "; " : "", idle->first->label, describe_rate(idle->rate).text);
    if (idle_count > 1)
        phrase_append(text, LIMIT_SIZE, " (%u links in all)", idle_count);
    return limit;
}
