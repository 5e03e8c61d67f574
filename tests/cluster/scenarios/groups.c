/* Groups inside one job. */
#include <dirent.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "scenario.h"

enum {
    MOST_RANKS = 16,
    GROUPS = 6,
    COUNT = 300001,
    LIVE_GROUPS = 40,
    PASSING_GROUPS = 200,
};

struct group {
    int ranks[MOST_RANKS];
    int size;
    gradsum_context *context; /* NULL for a rank that is not in it */
};

static void create(const struct rank *self, struct group *group, const char *name)
{
    gradsum_group_options options = GRADSUM_GROUP_OPTIONS_INIT;
    options.name = name;
    for (int i = 0; i < group->size; i++) {
        if (group->ranks[i] != self->rank)
            continue;
        must(gradsum_group_create(self->job, group->ranks, group->size, &options, &group->context));
        CHECK(gradsum_rank(group->context) == i && gradsum_size(group->context) == group->size);
    }
}

static struct group everyone(const struct rank *self, const char *name)
{
    struct group group = {.size = self->size};
    for (int i = 0; i < self->size; i++)
        group.ranks[i] = i;
    create(self, &group, name);
    return group;
}

/* All ranks backwards, one for each machine, one machine's, all but the first of each, and two that
 * are drawn. */
static bool belongs(const struct rank *self, int shape, int rank)
{
    int local_size = gradsum_local_size(self->job);
    bool drawn = mix((uint64_t)shape * MOST_RANKS + (uint64_t)rank) % 3 > 0;
    return (const bool[GROUPS]){true,
                                rank % local_size == self->rank % local_size,
                                rank / local_size == self->rank / local_size,
                                rank % local_size > 0,
                                drawn,
                                drawn}[shape];
}

static void create_shapes(const struct rank *self, struct group groups[GROUPS])
{
    for (int shape = 0; shape < GROUPS; shape++) {
        groups[shape] = (struct group){0};
        for (int i = 0; i < self->size; i++) {
            int rank = shape % 5 == 0 ? self->size - 1 - i : i;
            if (belongs(self, shape, rank))
                groups[shape].ranks[groups[shape].size++] = rank;
        }
        create(self, &groups[shape], (char[]){(char)('a' + shape), 0});
    }
}

static int32_t value_of(int rank, int shape, int index)
{
    return (rank + 1) * (shape + 1) + index % 1000;
}

/* Each rank starts every group's allreduce in an order of its own, and waits only then. */
static void sum_in_all(const struct rank *self, const struct group groups[GROUPS], int round)
{
    int32_t *values = allocate(sizeof(int32_t[GROUPS][COUNT]));
    gradsum_handle *handles[GROUPS];
    for (int i = 0; i < GROUPS; i++) {
        int shape = (self->rank % 2 ? GROUPS - 1 - i : i + self->rank + round) % GROUPS;
        int32_t *own = values + (size_t)shape * COUNT;
        for (int index = 0; index < COUNT; index++)
            own[index] = value_of(self->rank, shape, index);
        if (groups[shape].context)
            must(gradsum_allreduce(groups[shape].context, own, own, COUNT, GRADSUM_I32, GRADSUM_SUM,
                                   NULL, &handles[shape]));
    }
    for (int shape = 0; shape < GROUPS; shape++) {
        if (!groups[shape].context)
            continue;
        finish(handles[shape]);
        for (int index = 0; index < COUNT; index++) {
            int32_t sum = 0;
            for (int i = 0; i < groups[shape].size; i++)
                sum += value_of(groups[shape].ranks[i], shape, index);
            CHECK(values[(size_t)shape * COUNT + index] == sum);
        }
    }
    free(values);
}

static void destroy(const struct group *groups, int count)
{
    for (int i = 0; i < count; i++) {
        if (groups[i].context)
            must(gradsum_finalize(groups[i].context));
    }
}

/* The first group is left for the job's end to destroy. */
void run_groups(const struct rank *self)
{
    struct group groups[GROUPS];
    create_shapes(self, groups);
    for (int round = 0; round < 3; round++)
        sum_in_all(self, groups, round);
    for (int shape = 0; shape < GROUPS; shape++) {
        gradsum_context *context = groups[shape].context;
        if (!context)
            continue;
        struct rank member = {context, gradsum_rank(context), gradsum_size(context), "5003"};
        if (shape % 2 == 0)
            run_collectives(&member);
        run_named(&member);
        pass_messages(&member, 5003);
    }
    destroy(groups + 1, GROUPS - 1);
}

/* All ranks but the last sum in a group, and that one does nothing, until the job is ended. */
void run_all_but_one(const struct rank *self)
{
    static int32_t zeros[COUNT];
    struct group group = {.size = self->size - 1};
    for (int i = 0; i < group.size; i++)
        group.ranks[i] = i;
    create(self, &group, NULL);
    announce(self);
    while (group.context)
        must(gradsum_allreduce(group.context, zeros, zeros, COUNT, GRADSUM_I32, GRADSUM_SUM, NULL,
                               NULL));
    sleep(600);
}

/* Makes, uses and destroys groups until the file named by the word exists. */
void run_groups_until(const struct rank *self)
{
    must(gradsum_barrier(self->job, NULL, NULL));
    announce(self);
    for (int32_t round = 0, stop = 0; !stop; round++) {
        struct group groups[GROUPS];
        create_shapes(self, groups);
        sum_in_all(self, groups, round);
        destroy(groups, GROUPS);
        pass_messages(self, COUNT);
        stop = access(self->word, F_OK) == 0;
        must(gradsum_allreduce(self->job, &stop, &stop, 1, GRADSUM_I32, GRADSUM_MAX, NULL, NULL));
    }
}

static int count_entries(const char *folder)
{
    struct dirent **entries = NULL;
    int count = scandir(folder, &entries, NULL, NULL);
    for (int i = 0; i < count; i++)
        free(entries[i]);
    free(entries);
    return count;
}

static long resident_kib(void)
{
    char text[128] = "";
    FILE *file = fopen("/proc/self/statm", "re");
    CHECK(file && fgets(text, sizeof text, file) && fclose(file) == 0);
    return strtol(strchr(text, ' '), NULL, 10) * (sysconf(_SC_PAGESIZE) / 1024);
}

static void use(const struct rank *self, const struct group *group, float *values)
{
    values[COUNT - 1] = 1;
    must(gradsum_allreduce(group->context, values, values, COUNT, GRADSUM_F32, GRADSUM_SUM, NULL,
                           NULL));
    CHECK(values[COUNT - 1] == (float)self->size);
}

/* Prints what the groups have added to the process. */
void run_group_costs(const struct rank *self)
{
    float *values = allocate(COUNT * sizeof *values);
    struct group groups[LIVE_GROUPS];
    use(self, &(struct group){.context = self->job}, values);
    use_every_server(self);
    int threads = count_entries("/proc/self/task"), descriptors = count_entries("/proc/self/fd");
    long resident = resident_kib();
    must(gradsum_barrier(self->job, NULL, NULL));
    for (int i = 0; i < LIVE_GROUPS; i++) {
        groups[i] = everyone(self, NULL);
        use(self, &groups[i], values);
    }
    threads = count_entries("/proc/self/task") - threads;
    descriptors = count_entries("/proc/self/fd") - descriptors;
    destroy(groups, LIVE_GROUPS);
    for (int i = 0; i < PASSING_GROUPS; i++) {
        groups[0] = everyone(self, NULL);
        use(self, groups, values);
        destroy(groups, 1);
    }
    printf("%d threads, %d descriptors, %ld KiB\n", threads, descriptors,
           resident_kib() - resident);
    free(values);
}

static void check_refusals(const struct rank *self)
{
    gradsum_context *group = NULL;
    int other = (self->rank + 1) % self->size;
    gradsum_group_options options = GRADSUM_GROUP_OPTIONS_INIT;
    options.stall_timeout = -1;
    REFUSED(gradsum_group_create(self->job, &self->rank, 0, NULL, &group), "at least one rank");
    REFUSED(gradsum_group_create(self->job, &self->size, 1, NULL, &group), "ranks go from 0 to");
    REFUSED(gradsum_group_create(self->job, (int[]){self->rank, self->rank}, 2, NULL, &group),
            "twice");
    REFUSED(gradsum_group_create(self->job, &other, 1, NULL, &group), "only its members");
    REFUSED(gradsum_group_create(self->job, &self->rank, 1, &options, &group), "cannot be -1");
    CHECK(!group);
}

/* The last rank does what the word says, in place of the group's allreduce. */
void run_group_mishap(const struct rank *self)
{
    int32_t values[2] = {0};
    bool is_last = self->rank == self->size - 1;
    check_refusals(self);
    if (is_last && strcmp(self->word, "leaves") == 0)
        return;
    gradsum_context *group = NULL;
    gradsum_group_options options = {sizeof options, "pair",
                                     strcmp(self->word, "waits") == 0 ? 1 : 0};
    if (self->rank == 0 || is_last)
        must(gradsum_group_create(self->job, (int[]){self->size - 1, 0}, 2, &options, &group));
    if (is_last && strcmp(self->word, "destroys") == 0)
        must(gradsum_finalize(group));
    else if (self->rank == 0 || (is_last && strcmp(self->word, "differs") == 0))
        must(gradsum_allreduce(group, values, values, 1 + is_last, GRADSUM_I32, GRADSUM_SUM, NULL,
                               NULL));
    while (strcmp(self->word, "leaves") != 0) {
        must(gradsum_check(self->job));
        usleep(10000);
    }
}
