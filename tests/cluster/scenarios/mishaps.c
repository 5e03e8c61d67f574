/* Scenarios in which a caller misbehaves, or the job is to fail. */
#include <netinet/in.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "scenario.h"

static gradsum_status sum(const struct rank *self, const char *name, void *values, uint64_t count,
                          gradsum_dtype dtype, gradsum_handle **handle)
{
    gradsum_context *job = self->job;
    if (name)
        return gradsum_push_pull(job, name, values, values, count, dtype, GRADSUM_SUM, NULL,
                                 handle);
    return gradsum_allreduce(job, values, values, count, dtype, GRADSUM_SUM, NULL, handle);
}

static void check_job_works(const struct rank *self)
{
    int32_t one = 1;
    must(sum(self, NULL, &one, 1, GRADSUM_I32, NULL));
    CHECK(one == self->size);
}

static void refuse_names(const struct rank *self, float *values)
{
    char long_name[300] = {0};
    memset(long_name, 'x', 256);
    REFUSED(sum(self, long_name, values, 8, GRADSUM_F32, NULL), "1 to 255 bytes");
    REFUSED(sum(self, "", values, 8, GRADSUM_F32, NULL), "1 to 255 bytes");

    /* Rank 0's is in flight for as long as the others have not passed the barrier. */
    gradsum_handle *handle = NULL;
    if (self->rank == 0) {
        must(sum(self, "w", values, 8, GRADSUM_F32, &handle));
        CHECK(gradsum_wait_for(handle, 0.01) == GRADSUM_PENDING);
        REFUSED(sum(self, "w", values, 8, GRADSUM_F32, NULL), "\"w\" is still in flight");
    }
    must(gradsum_barrier(self->job, NULL, NULL));
    if (self->rank != 0)
        must(sum(self, "w", values, 8, GRADSUM_F32, &handle));
    finish(handle);
    REFUSED(sum(self, "w", values, 7, GRADSUM_F32, NULL), "f32[8], and now as");
}

/* "w" has been sent exactly. */
static void refuse_wire_formats(gradsum_context *job, float *values)
{
    gradsum_options options = GRADSUM_OPTIONS_INIT;
    options.wire = GRADSUM_WIRE_INT8;
    const char *unsuited = "only a sum or a mean of f32 can be sent as int8";
    REFUSED(gradsum_allreduce(job, values, values, 8, GRADSUM_I32, GRADSUM_SUM, &options, NULL),
            unsuited);
    REFUSED(gradsum_allreduce(job, values, values, 8, GRADSUM_F32, GRADSUM_MAX, &options, NULL),
            unsuited);
    REFUSED(gradsum_broadcast(job, values, 8, GRADSUM_F32, 0, &options, NULL), unsuited);
    REFUSED(
        gradsum_push_pull(job, "w", values, values, 8, GRADSUM_F32, GRADSUM_SUM, &options, NULL),
        "sent as int8");
    options.wire = 6;
    REFUSED(gradsum_barrier(job, &options, NULL), "6 is not a gradsum_wire");

    /* A program built before there were formats has anything at all in that place. */
    options.struct_size = offsetof(gradsum_options, wire);
    must(gradsum_barrier(job, &options, NULL));
}

/* For two ranks or more. */
void run_refusals(const struct rank *self)
{
    gradsum_context *job = self->job;
    float values[16] = {0};
    REFUSED(sum(self, NULL, NULL, 8, GRADSUM_F32, NULL), "the input is NULL");
    REFUSED(sum(self, NULL, values, 8, 7, NULL), "7 is not a gradsum_dtype");
    REFUSED(sum(self, NULL, values, UINT64_MAX, GRADSUM_F32, NULL), "more than memory");
    REFUSED(gradsum_allreduce(job, values, values, 8, GRADSUM_U8, 8, NULL, NULL), "gradsum_op");
    REFUSED(gradsum_allreduce(job, values, values + 1, 8, GRADSUM_F32, GRADSUM_SUM, NULL, NULL),
            "overlap");
    REFUSED(gradsum_broadcast(job, values, 8, GRADSUM_F32, self->size, NULL, NULL), "the root is");
    REFUSED(gradsum_barrier(job, &(gradsum_options){0}, NULL), "struct_size");
    REFUSED(gradsum_barrier(NULL, NULL, NULL), "the context is NULL");
    REFUSED(gradsum_wait(NULL), "the handle is NULL");
    refuse_names(self, values);
    refuse_wire_formats(job, values);

    struct {
        gradsum_options options;
        uint64_t later_field;
    } newer = {{.struct_size = sizeof newer}, 1};
    CHECK(gradsum_barrier(job, &newer.options, NULL) == GRADSUM_ERROR_UNSUPPORTED);
    newer.later_field = 0;
    must(gradsum_barrier(job, &newer.options, NULL));
    check_job_works(self);
}

void run_forks(const struct rank *self)
{
    for (int i = 0; i < 3; i++) {
        gradsum_handle *handle = NULL;
        must(gradsum_barrier(self->job, NULL, &handle));
        pid_t child = fork();
        if (child == 0) {
            REFUSED(gradsum_wait(handle), "forked child");
            REFUSED(gradsum_barrier(self->job, NULL, NULL), "forked child");
            REFUSED(gradsum_finalize(self->job), "forked child");
            _Exit(0);
        }
        int status = -1;
        CHECK(waitpid(child, &status, 0) == child && status == 0);
        finish(handle);
        check_job_works(self);
    }
}

/* Rank 0 is busy for the word's seconds, twice: before its sum, and when the others have left, with
 * their own sums still unfinished. */
void run_late(const struct rank *self)
{
    static int32_t one = 1;
    unsigned pause = self->rank == 0 ? (unsigned)strtoul(self->word, NULL, 10) : 0;
    sleep(pause);
    gradsum_handle *handle = NULL;
    must(sum(self, "late", &one, 1, GRADSUM_I32, &handle));
    if (self->rank == 0) {
        must(gradsum_wait(handle));
        CHECK(one == self->size);
    }
    gradsum_release(handle);
    sleep(pause);
}

/* The last rank gives up halfway through a sum. Each unmaps its tensor before it finalizes. */
void run_abort_halfway(const struct rank *self)
{
    const size_t count = 16 << 20, bytes = count * sizeof(int32_t);
    int32_t *values = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    gradsum_handle *handle = NULL;
    CHECK(values != MAP_FAILED);
    values[count / 4] = 1;
    must(sum(self, NULL, values, count, GRADSUM_I32, &handle));
    if (self->rank == self->size - 1) {
        while (((volatile int32_t *)values)[count / 4] == 1 &&
               gradsum_test(handle) == GRADSUM_PENDING)
            usleep(100);
        gradsum_abort(self->job, "halfway");
    }
    gradsum_wait(handle);
    gradsum_release(handle);
    munmap(values, bytes);
    gradsum_status status = gradsum_finalize(self->job);
    fprintf(stderr, "%s\n", gradsum_last_error());
    exit(status != GRADSUM_OK);
}

/* The last rank departs from the others in the way that the word names. */
void run_disagree(const struct rank *self)
{
    static float values[4000000];
    bool odd = self->rank == self->size - 1;
    const char *name = strncmp(self->word, "named-", 6) == 0 ? "weight" : NULL;
    const char *way = odd ? self->word + (name ? 6 : 0) : "";
    bool is_large = strstr(self->word, "empty") || strstr(self->word, "large");
    uint64_t count = is_large ? sizeof values / sizeof *values : 1000;
    check_job_works(self);

    if (strcmp(way, "length") == 0)
        count = 998;
    else if (strcmp(way, "empty") == 0)
        count = 0;
    else if (strcmp(way, "typo") == 0)
        name = "wieght";
    else if (strstr(way, "kind"))
        must(gradsum_broadcast(self->job, values, count, GRADSUM_F32, 0, NULL, NULL));
    else if (strcmp(way, "abort") == 0)
        gradsum_abort(self->job, "the disk is full");
    else if (strcmp(way, "vanish") == 0)
        _Exit(0);
    must(sum(self, name, values, count, strcmp(way, "type") ? GRADSUM_F32 : GRADSUM_I32, NULL));
    if (strcmp(way, "extra") == 0)
        must(sum(self, name, values, count, GRADSUM_F32, NULL));
}

static gradsum_status sum_shaped(const struct rank *self, const char *name, const char *sizes)
{
    static float values[6];
    int64_t shape[16];
    gradsum_options options = GRADSUM_OPTIONS_INIT;
    options.shape = shape;
    for (char *end; *sizes && *sizes != '/'; sizes = end + (*end == 'x'))
        shape[options.dimensions++] = strtoll(sizes, &end, 10);
    if (name)
        return gradsum_push_pull(self->job, name, values, values, 6, GRADSUM_F32, GRADSUM_SUM,
                                 &options, NULL);
    return gradsum_allreduce(self->job, values, values, 6, GRADSUM_F32, GRADSUM_SUM, &options,
                             NULL);
}

/* The word is like "2x3/3x2/name": the shape of most ranks, that of the last, and perhaps a name.
 */
void run_shapes(const struct rank *self)
{
    const char *odd = strchr(self->word, '/') + 1, *name = strchr(odd, '/');
    must(sum_shaped(self, NULL, self->word));
    must(sum_shaped(self, "agreed", odd));
    REFUSED(sum_shaped(self, "agreed", self->word), "the shapes differ");
    REFUSED(sum_shaped(self, NULL, "2x-3"), "dimension 1 of the shape has the size -3");
    puts("agreed");
    must(gradsum_barrier(self->job, NULL, NULL));
    must(sum_shaped(self, name, self->rank == self->size - 1 ? odd : self->word));
}

/* Each rank submits a name of its own. With the word "busy" it goes on to other work until the job
 * fails. */
void run_orphans(const struct rank *self)
{
    static float value;
    char name[32];
    snprintf(name, sizeof name, "own.%d", self->rank);
    gradsum_handle *handle = NULL;
    must(sum(self, name, &value, 1, GRADSUM_F32, &handle));
    gradsum_release(handle);
    while (strcmp(self->word, "busy") == 0) {
        check_job_works(self);
        usleep(10000);
    }
}

static volatile sig_atomic_t was_told;

static void note_signal(int number)
{
    was_told = number;
}

/* Two sums, with the word as their name. The odd ranks wait for SIGUSR1 before the second. */
void run_idle(const struct rank *self)
{
    const char *name = self->word[0] ? self->word : NULL;
    int32_t value = 1;
    signal(SIGUSR1, note_signal);
    must(sum(self, name, &value, 1, GRADSUM_I32, NULL));
    announce(self);
    while (self->rank % 2 && !was_told)
        usleep(10000);
    must(sum(self, name, &value, 1, GRADSUM_I32, NULL));
}

/* The others leave, while rank 0 stays until the file named by the word exists. */
void run_linger(const struct rank *self)
{
    check_job_works(self);
    announce(self);
    while (self->rank == 0 && access(self->word, F_OK) != 0)
        usleep(10000);
}

/* Rank 0 ends its side of a connection to the port in the word, so that only the server sees
 * anything amiss. It sums again when that connection is gone. */
void run_hang_up(const struct rank *self)
{
    use_every_server(self);
    struct sockaddr_in peer = {0};
    int last = -1, port = (int)strtol(self->word, NULL, 10);
    for (int fd = 0; fd < 256 && self->rank == 0 && last < 0; fd++) {
        if (getpeername(fd, (struct sockaddr *)&peer, &(socklen_t){sizeof peer}) == 0 &&
            peer.sin_family == AF_INET && ntohs(peer.sin_port) == port)
            CHECK(shutdown(last = fd, SHUT_WR) == 0);
    }
    while (getpeername(last, (struct sockaddr *)&peer, &(socklen_t){sizeof peer}) == 0 &&
           ntohs(peer.sin_port) == port)
        usleep(1000);
    check_job_works(self);
}

/* After SIGTERM or SIGINT it takes half a second, and one more sum, to stop. */
void run_until_told(const struct rank *self)
{
    signal(SIGTERM, note_signal);
    signal(SIGINT, note_signal);
    check_job_works(self);
    announce(self);
    while (!was_told)
        usleep(10000);
    for (int i = 0; i < 50; i++)
        usleep(10000);
    check_job_works(self);
}

/* Prints its process id, and sums until the job fails. */
void run_endless(const struct rank *self)
{
    static float values[1000000];
    check_job_works(self);
    announce(self);
    for (int step = 0; step < 100000; step++)
        must(sum(self, step % 2 ? "w" : NULL, values, sizeof values / sizeof *values, GRADSUM_F32,
                 NULL));
    CHECK(!"the job was to fail");
}
