/* The job's links, and what is known of their rates. A machine and the servers beside it have one
 * link, and so have spare servers that share a host. */
#pragma once

#include "common/control/shares.h"
#include "scheduler/membership.h"

enum {
    LIMIT_SIZE = 4 * LABEL_SIZE
};

struct link {
    struct link *older;
    uint32_t machine;                  /* 1 more than its machine; 0 for spare servers */
    uint32_t index;                    /* among the seated links */
    uint32_t node_count, server_count; /* that are seated */
    const struct peer *first;          /* of those */

    /* In bytes a second, each way. */
    double rate;      /* 0 until it is known */
    double best_rate; /* of those that it has had before */
    double changed_at, gauged_at;
    double gauge_seconds; /* that its last reading took */

    struct gauge {
        enum {
            GAUGE_IDLE,
            GAUGE_WAITING,
            GAUGE_OPEN,
            GAUGE_READ
        } stage;
        uint32_t number;
        bool uses_all_machines;
        double earlier_reading; /* if it is being confirmed; the lower of the two counts */
        uint32_t source_count;
        uint32_t awaited_count;
        double opened_at;
        double reading, round_trip;
    } gauge;

    char name[];
};

/* Zero it. A link is remembered when its servers have gone, in case they come back. */
struct links {
    struct link *newest;

    /* As of the last call of links_seat(): the machines' links, and then the spare ones. */
    uint32_t machine_count, count;
    struct link **seated;
    uint64_t *rates, *planned_rates;
    uint64_t *weights, *trial_weights; /* that the roster has, and that a new one would */
    bool is_one_host;                  /* so that no link can be slower than another */
};

void links_free(struct links *links);

/* Gives the peer its link, unless it has one. */
enum status links_attach(struct links *links, const struct membership *membership,
                         struct peer *peer, struct error *error);

/* For workers that have been seated anew. A newcomer takes over what is known of its link. */
enum status links_renumber(struct links *links, const struct membership *membership,
                           struct error *error);

/* For a membership that has changed. It evens the rates out. */
enum status links_seat(struct links *links, const struct membership *membership,
                       struct error *error);

/* Gives links that are unknown the median rate, and those that differ by no more than measuring
 * errs the same one. */
void links_even_out(struct links *links);

/* It borrows from the links. */
struct cluster links_cluster(const struct links *links);

/* Finds `planned_rates` and `trial_weights`, and returns the seconds that a byte would take. */
double links_plan(const struct links *links);

/* The link that the job would gain most from if it were as fast as the fastest machine's, or NULL
 * if none is slower than that. `text` becomes a sentence about it, and about servers without a
 * share, or "". */
const struct link *links_describe_limit(const struct links *links, char text[LIMIT_SIZE]);

/* Whether some link is far slower than the fastest machine's, and not just by noise. */
bool links_are_uneven(const struct links *links);

double links_fastest_machine(const struct links *links);

/* Such as "400 Mbit/s". */
struct rate_words {
    char text[32];
};

struct rate_words describe_rate(double bytes_per_second);
