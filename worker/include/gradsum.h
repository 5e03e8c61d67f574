/* gradsum: sums tensors across the processes of a training job, through CPU servers.
 *
 *     gradsum_context *job;
 *     if (gradsum_init(NULL, &job) != GRADSUM_OK ||
 *         gradsum_allreduce(job, values, values, count, GRADSUM_F32, GRADSUM_MEAN, NULL, NULL) ||
 *         gradsum_finalize(job))
 *         fprintf(stderr, "%s\n", gradsum_last_error());
 *
 * Any thread may call any function, but gradsum_finalize() must be the last call on a context.
 * The library never exits and installs no signal handlers. A context belongs to the process that
 * made it: in a forked child, operations on it are refused, and its sockets are closed.
 *
 * A program that follows a release's user docs, this file among them, keeps working with later
 * releases. One is broken only where users gain, and CHANGELOG.md then gives the upgrade step.
 * Whatever is not documented may change. */
#ifndef GRADSUM_H
#define GRADSUM_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define GRADSUM_API __attribute__((visibility("default")))

/* ---- Results ---- */

typedef enum gradsum_status {
    GRADSUM_OK = 0,
    GRADSUM_PENDING = 1,           /* not finished yet; not an error */
    GRADSUM_ERROR_ARGUMENT = 2,    /* the call was refused, and the job goes on */
    GRADSUM_ERROR_SETTING = 3,     /* a variable is wrong, or conflicts with another node's */
    GRADSUM_ERROR_MEMORY = 4,      /* memory ran out */
    GRADSUM_ERROR_SYSTEM = 5,      /* a system call failed */
    GRADSUM_ERROR_TIMEOUT = 6,     /* the job did not assemble, or an operation stalled */
    GRADSUM_ERROR_MISMATCH = 7,    /* ranks disagree about an operation */
    GRADSUM_ERROR_PEER = 8,        /* a node or a link was lost */
    GRADSUM_ERROR_UNSUPPORTED = 9, /* this version or build cannot do what was asked */
    GRADSUM_ERROR_ABORTED = 10,    /* a rank called gradsum_abort(), or a node was told to stop */
    GRADSUM_ERROR_DEVICE = 11,     /* there is no GPU, or CUDA or NCCL failed */
    GRADSUM_REGROUPED = 12         /* an elastic job has other ranks now: call gradsum_regroup() */
} gradsum_status;

/* The library's version, such as "0.1.0". */
GRADSUM_API const char *gradsum_version(void);

/* A short fixed name for a status. */
GRADSUM_API const char *gradsum_status_name(gradsum_status status);

/* The cause of this thread's latest error. The text is valid until the thread's next call. */
GRADSUM_API const char *gradsum_last_error(void);

/* ---- Joining and leaving ---- */

/* A set of ranks that communicate: the whole job, or a group. Ranks and roots are always relative
 * to the context given. */
typedef struct gradsum_context gradsum_context;

typedef struct gradsum_init_options {
    size_t struct_size; /* sizeof(gradsum_init_options) */

    /* "NAME=value" strings, ending with NULL, that take precedence over the environment. */
    const char *const *settings;

    /* Called several times a second while the job assembles. Non-zero gives up. */
    int (*interrupted)(void *user);
    void *user;
} gradsum_init_options;

/* Joins the job that the environment describes, and returns once it has assembled. With no
 * variables set, the job is this process alone. `options` may be NULL. The daemons serve one job,
 * unless they were started with --persist. */
GRADSUM_API gradsum_status gradsum_init(const gradsum_init_options *options,
                                        gradsum_context **context);

/* Finishes this rank's operations, waits until every rank has called it too, and frees the context
 * and its groups whatever the result. A process that ends without it counts as lost.
 *
 * Given a group, it waits only for this rank's operations in it. The group's memory is returned
 * once all of its ranks have called it. */
GRADSUM_API gradsum_status gradsum_finalize(gradsum_context *context);

/* Ends the job: on every rank, pending and later operations fail with `cause`. Call
 * gradsum_finalize() afterwards all the same. */
GRADSUM_API void gradsum_abort(gradsum_context *context, const char *cause);

/* GRADSUM_OK, GRADSUM_REGROUPED, or the error that has ended the job. For a program that is waiting
 * for something else, and should stop if a rank is lost. */
GRADSUM_API gradsum_status gradsum_check(gradsum_context *context);

/* Ranks count processes: rank = machine * local size + local rank. */
GRADSUM_API int gradsum_rank(const gradsum_context *context);
GRADSUM_API int gradsum_size(const gradsum_context *context);
GRADSUM_API int gradsum_local_rank(const gradsum_context *context);
GRADSUM_API int gradsum_local_size(const gradsum_context *context);

/* GRADSUM_MAX_STALENESS if any worker has BYTEPS_ENABLE_ASYNC=1, and otherwise 0. It is for
 * programs that can train asynchronously, and changes no operation. */
GRADSUM_API int gradsum_max_staleness(const gradsum_context *context);

/* ---- Elastic jobs ----
 *
 * With GRADSUM_MIN_WORKERS set, the job *regroups* when a machine is lost, leaves or joins. From
 * then on all unfinished and later operations of a context and of its groups give
 * GRADSUM_REGROUPED, and their outputs are undefined. The program then calls gradsum_regroup(), and
 * goes on from its last commit.
 *
 * Survivors keep their order, and newcomers follow them. So rank 0 has the state of the last
 * commit, and should broadcast it after gradsum_init() and after each gradsum_regroup(). */

/* The ranks that an elastic job needs to go on; 0 if the job is not elastic. With fewer, operations
 * still work, so that the program can save its state before it commits. */
GRADSUM_API int gradsum_min_size(const gradsum_context *context);

/* A collective that ends a step, for a rank that has the step's results. It gives GRADSUM_OK on
 * every rank that stays in the job, or GRADSUM_REGROUPED on every one: apply the step only after
 * the first.
 *
 * Newcomers join here, so the job may have regrouped after GRADSUM_OK too. A job with too few ranks
 * waits here for them, and fails after GRADSUM_JOIN_TIMEOUT. */
GRADSUM_API gradsum_status gradsum_commit(gradsum_context *context);

/* If the job has regrouped, frees `*context` and its groups, and puts the new job there. It has new
 * ranks, and no tensor names yet. Local ranks, and memory from gradsum_alloc(), stay as they were.
 * No other thread may be using the old context. After an error, that is still to be finalized. */
GRADSUM_API gradsum_status gradsum_regroup(gradsum_context **context);

/* In place of gradsum_finalize(), right after a commit: the job goes on without this machine. All
 * of its ranks call it. It frees the context, unless it gives GRADSUM_ERROR_ARGUMENT. */
GRADSUM_API gradsum_status gradsum_leave(gradsum_context *context);

/* As gradsum_abort(), for a cause that lies with this machine alone: an elastic job goes on without
 * it, as after a loss. The machine's operations fail with GRADSUM_ERROR_PEER. */
GRADSUM_API void gradsum_abort_machine(gradsum_context *context, const char *cause);

/* ---- Groups ----
 *
 * A group is a context for some of the job's ranks. It shares the job's threads, connections and
 * servers. Groups are independent: ranks may start operations of different groups in any order. A
 * failure in any group ends the whole job. */

typedef struct gradsum_group_options {
    size_t struct_size; /* sizeof(gradsum_group_options) */

    /* Tells apart groups of the same ranks, and names the group in errors and traces. It may be
     * NULL, and has at most 255 bytes. */
    const char *name;

    double stall_timeout; /* in seconds, in place of GRADSUM_STALL_TIMEOUT; 0 keeps that */
} gradsum_group_options;

/* Makes the group whose rank i is rank `ranks[i]` of `context`. Only its members call, each with
 * the same ranks and name; calls that are equal in both are matched in order. It does not wait for
 * the other members. `options` may be NULL. gradsum_finalize() destroys the group.
 *
 * If the ranks do not form equal machines in their order, each counts as a machine of the group. */
GRADSUM_API gradsum_status gradsum_group_create(gradsum_context *context, const int *ranks,
                                                int count, const gradsum_group_options *options,
                                                gradsum_context **group);

/* Changes how long this rank lets the context's operations go without progress, also those that
 * have started. */
GRADSUM_API gradsum_status gradsum_set_stall_timeout(gradsum_context *context, double seconds);

/* ---- Memory ----
 *
 * Operations take any memory. Over RDMA, host memory from here is sent without a copy. Allocating
 * is slow there, and counts against `ulimit -l`, so make a few large blocks and keep them. */

/* Zeroed host memory, aligned to a page. It lasts until gradsum_free() or the job's end, and
 * is absent from a forked child. After an error `*memory` is NULL, and the job goes on. */
GRADSUM_API gradsum_status gradsum_alloc(gradsum_context *context, size_t bytes, void **memory);

/* Refuses memory that an unfinished operation is using. `memory` may be NULL. */
GRADSUM_API gradsum_status gradsum_free(gradsum_context *context, void *memory);

/* ---- Operations ----
 *
 * Counts are in elements. Buffers are contiguous and need no alignment in host memory. `options`
 * may be NULL. With `handle` NULL an operation blocks until it has finished; otherwise it returns
 * at once, and the buffers belong to the library until the handle has finished.
 *
 * An operation refused with GRADSUM_ERROR_ARGUMENT has not happened. One cause is a buffer that is
 * not in the memory, host or GPU, that the options name. An error after an operation has started
 * ends the job, with the same cause on every rank. */

typedef enum gradsum_dtype {
    GRADSUM_F32 = 0,
    GRADSUM_F16 = 1,
    GRADSUM_BF16 = 2,
    GRADSUM_F64 = 3,
    GRADSUM_I32 = 4,
    GRADSUM_I64 = 5,
    GRADSUM_U8 = 6
} gradsum_dtype;

/* For a given number of machines and processes, results have the same bits on every rank and in
 * every run. */
typedef enum gradsum_op {
    GRADSUM_SUM = 0,  /* integers wrap around */
    GRADSUM_MEAN = 1, /* integers round down, and never overflow */
    GRADSUM_MIN = 2,  /* NaN wins */
    GRADSUM_MAX = 3,  /* NaN wins */
    GRADSUM_BAND = 4, /* these three are bitwise, and take only integers */
    GRADSUM_BOR = 5,
    GRADSUM_BXOR = 6,
    GRADSUM_PRODUCT = 7 /* integers wrap around */
} gradsum_op;

typedef enum gradsum_memory {
    GRADSUM_MEMORY_HOST = 0,
    GRADSUM_MEMORY_CUDA = 1 /* a process uses one GPU: that of its first operation */
} gradsum_memory;

/* How a sum or a mean of f32 travels between machines; other operations refuse all but the first.
 * Each machine's part is rounded, servers sum in f32, and the result is rounded again. It has the
 * same bits on every rank and in every run. inf and NaN pass. */
typedef enum gradsum_wire {
    GRADSUM_WIRE_EXACT = 0,
    GRADSUM_WIRE_BF16 = 1, /* half the bytes; to nearest even */
    GRADSUM_WIRE_FP16 = 2, /* likewise; beyond 65504 lies inf */
    GRADSUM_WIRE_INT8 = 3, /* 66 bytes for 64 elements; rounded at random, without bias */

    /* These two are for gradients in host memory, with the error feedback below. An operation
     * only carries its messages, with one bit or four for each element. */
    GRADSUM_WIRE_ONEBIT = 4, /* 12 bytes for 64 elements */
    GRADSUM_WIRE_TOPK = 5    /* about 15 */
} gradsum_wire;

typedef struct gradsum_options {
    size_t struct_size;    /* sizeof(gradsum_options) */
    int32_t priority;      /* for gradsum_push_pull(): higher goes first */
    gradsum_memory memory; /* where the buffers are; the same on every rank */
    void *stream;          /* for CUDA memory: the cudaStream_t whose work produces the input */
    gradsum_wire wire;     /* the same on every rank */

    /* GRADSUM_WIRE_INT8 rounds by a tensor's name, this number and each element's offset. 0 stands
     * for the library's count, from 1: of this name's uses, or of the job's collectives. To repeat
     * a run after resuming it, give a number of your own, such as the step: the same on every rank,
     * and a new one for each use of a name and for each collective. */
    uint32_t use_count;

    /* The tensor's sizes, so that ranks with equal counts but different shapes get an error. Every
     * rank gives the same shape, or none (0 dimensions). It is only compared: its product need not
     * be the count. It is read during the call, and not kept. */
    const int64_t *shape;
    uint32_t dimensions;
} gradsum_options;

/* gradsum_options options = GRADSUM_OPTIONS_INIT; */
/* clang-format off */
#define GRADSUM_OPTIONS_INIT {sizeof(gradsum_options), 0, GRADSUM_MEMORY_HOST, NULL, \
                              GRADSUM_WIRE_EXACT, 0, NULL, 0}
#define GRADSUM_GROUP_OPTIONS_INIT {sizeof(gradsum_group_options), NULL, 0}
#define GRADSUM_INIT_OPTIONS_INIT {sizeof(gradsum_init_options), NULL, NULL, NULL}
/* clang-format on */

typedef struct gradsum_handle gradsum_handle;

/* Reduces the tensor called `name` over all ranks. Ranks may submit names in any order; of those
 * that are ready everywhere, the highest priority travels first, partition by partition.
 *
 * A name's first use fixes its count, shape, type, operation, memory, wire format and priority
 * for the rest of the job. A name has at most 255 bytes, and is in flight once at a time. `output`
 * may be `input`. */
GRADSUM_API gradsum_status gradsum_push_pull(gradsum_context *context, const char *name,
                                             const void *input, void *output, uint64_t count,
                                             gradsum_dtype dtype, gradsum_op op,
                                             const gradsum_options *options,
                                             gradsum_handle **handle);

/* The collectives below must be issued by every rank in the same order. They are independent of
 * gradsum_push_pull(). A buffer that a rank does not use may be NULL. Input and output either do
 * not overlap, or are equal; where one holds a block for each rank, the other may be this rank's.
 *
 * A collective may be given the buffers of an earlier, unfinished one. It then starts when that has
 * finished, and so sees its result. */

/* Every rank's output becomes the reduction of all inputs. */
GRADSUM_API gradsum_status gradsum_allreduce(gradsum_context *context, const void *input,
                                             void *output, uint64_t count, gradsum_dtype dtype,
                                             gradsum_op op, const gradsum_options *options,
                                             gradsum_handle **handle);

/* The root's output becomes the reduction of all inputs. */
GRADSUM_API gradsum_status gradsum_reduce(gradsum_context *context, const void *input, void *output,
                                          uint64_t count, gradsum_dtype dtype, gradsum_op op,
                                          int root, const gradsum_options *options,
                                          gradsum_handle **handle);

/* Inputs hold one block of `count` for each rank; rank r's output becomes block r's reduction. */
GRADSUM_API gradsum_status gradsum_reduce_scatter(gradsum_context *context, const void *input,
                                                  void *output, uint64_t count, gradsum_dtype dtype,
                                                  gradsum_op op, const gradsum_options *options,
                                                  gradsum_handle **handle);

/* Every rank's buffer becomes the root's. */
GRADSUM_API gradsum_status gradsum_broadcast(gradsum_context *context, void *buffer, uint64_t count,
                                             gradsum_dtype dtype, int root,
                                             const gradsum_options *options,
                                             gradsum_handle **handle);

/* Outputs hold one block of `count` for each rank; block r becomes rank r's input. */
GRADSUM_API gradsum_status gradsum_allgather(gradsum_context *context, const void *input,
                                             void *output, uint64_t count, gradsum_dtype dtype,
                                             const gradsum_options *options,
                                             gradsum_handle **handle);

/* As gradsum_allgather(), for the root's output alone. */
GRADSUM_API gradsum_status gradsum_gather(gradsum_context *context, const void *input, void *output,
                                          uint64_t count, gradsum_dtype dtype, int root,
                                          const gradsum_options *options, gradsum_handle **handle);

/* The root's input holds one block of `count` for each rank; rank r's output becomes block r. */
GRADSUM_API gradsum_status gradsum_scatter(gradsum_context *context, const void *input,
                                           void *output, uint64_t count, gradsum_dtype dtype,
                                           int root, const gradsum_options *options,
                                           gradsum_handle **handle);

/* Inputs and outputs hold one block of `count` for each rank, and must not overlap. Block s of rank
 * r's output becomes block r of rank s's input. */
GRADSUM_API gradsum_status gradsum_all_to_all(gradsum_context *context, const void *input,
                                              void *output, uint64_t count, gradsum_dtype dtype,
                                              const gradsum_options *options,
                                              gradsum_handle **handle);

/* The same for blocks of any sizes, which lie end to end. Both arrays have a count for each rank,
 * and are not kept; NULL stands for zeros. Rank r's output_counts[s] must be rank s's
 * input_counts[r]. */
GRADSUM_API gradsum_status gradsum_all_to_all_uneven(gradsum_context *context, const void *input,
                                                     const uint64_t *input_counts, void *output,
                                                     const uint64_t *output_counts,
                                                     gradsum_dtype dtype,
                                                     const gradsum_options *options,
                                                     gradsum_handle **handle);

/* Finishes once every rank has issued it. */
GRADSUM_API gradsum_status gradsum_barrier(gradsum_context *context, const gradsum_options *options,
                                           gradsum_handle **handle);

/* ---- Error feedback ----
 *
 * With GRADSUM_WIRE_ONEBIT and GRADSUM_WIRE_TOPK, a rank sends only a rough message for its tensor,
 * and keeps the rest to send later. So a single sum is far off, but a tensor's sums add up.
 *
 *     gradsum_feedback_encode(&feedback, gradient, &options);
 *     gradsum_push_pull(job, name, feedback.message, feedback.message, message_count, GRADSUM_F32,
 *                       GRADSUM_MEAN, &options, NULL);
 *     gradsum_feedback_decode(&feedback, gradient);
 *
 * These calls compute in the caller's thread, on host memory, and need no job. */

/* One tensor on one rank. The arrays are the caller's, and do not overlap. The first two start as
 * zeros, and are training state: save them in checkpoints, and put them back if a step is undone.
 */
typedef struct gradsum_feedback {
    size_t struct_size; /* sizeof(gradsum_feedback) */
    gradsum_wire wire;
    uint64_t count;  /* of the tensor */
    float *residual; /* `count` elements that this rank has yet to send */
    float *history;  /* the same on every rank, or the sum fails with GRADSUM_ERROR_MISMATCH */
    float *message;
} gradsum_feedback;

/* How many elements the history and the message have. Both are 0 if `wire` has no feedback. */
GRADSUM_API gradsum_status gradsum_feedback_counts(gradsum_wire wire, uint64_t count,
                                                   uint64_t *history_count,
                                                   uint64_t *message_count);

/* Writes the message, and sets the wire format, use count and memory of `options` for its sum. */
GRADSUM_API gradsum_status gradsum_feedback_encode(const gradsum_feedback *feedback,
                                                   const float *input, gradsum_options *options);

/* Once the message holds the sum or the mean of all ranks'. If an input held inf or NaN, the output
 * holds NaN in the 64 elements around it, and the residual becomes zeros. */
GRADSUM_API gradsum_status gradsum_feedback_decode(const gradsum_feedback *feedback, float *output);

/* ---- Messages ----
 *
 * A message goes from one rank to another, or to itself, and is independent of all other
 * operations. A receive takes the oldest send from its peer with the same context and tag. The two
 * must have the same count and type; their shapes are not compared. */

enum {
    GRADSUM_ANY_SOURCE = -1
};

/* Finishes when the peer has received it. If the peer leaves first, the job fails. */
GRADSUM_API gradsum_status gradsum_send(gradsum_context *context, const void *input, uint64_t count,
                                        gradsum_dtype dtype, int peer, int64_t tag,
                                        const gradsum_options *options, gradsum_handle **handle);

/* `peer` may be GRADSUM_ANY_SOURCE. Unless `source` is NULL, it is an output too, and gets the
 * sender's rank. If all that could send it leave first, it fails with GRADSUM_ERROR_MISMATCH, and
 * the job goes on. */
GRADSUM_API gradsum_status gradsum_recv(gradsum_context *context, void *output, uint64_t count,
                                        gradsum_dtype dtype, int peer, int64_t tag, int *source,
                                        const gradsum_options *options, gradsum_handle **handle);

/* ---- Handles ----
 *
 * A handle may be tested and waited for any number of times, also after gradsum_finalize(), and is
 * released once. */

/* GRADSUM_PENDING, or the operation's result. */
GRADSUM_API gradsum_status gradsum_test(gradsum_handle *handle);

/* Blocks until the operation has finished, and returns its result. A lost node or a stall ends the
 * wait with an error, after GRADSUM_TIMEOUT or GRADSUM_STALL_TIMEOUT seconds. */
GRADSUM_API gradsum_status gradsum_wait(gradsum_handle *handle);

/* As gradsum_wait(), but returns GRADSUM_PENDING after `seconds`; the operation goes on. */
GRADSUM_API gradsum_status gradsum_wait_for(gradsum_handle *handle, double seconds);

/* Makes later work on the cudaStream_t `stream` wait for the operation. After GRADSUM_OK that work
 * sees the right result or never runs, and the name may be submitted again. If the job fails while
 * the stream waits, the process's work on the GPU is stopped, and all its later CUDA calls fail.
 *
 * For a collective it blocks only until the group's other ranks on this machine have called it too,
 * and the rest of the operation is enqueued. docs/guides/gpu.md lists the cases in which it blocks
 * for longer, such as a push_pull or a receive. For host memory, and in an elastic job, it is
 * gradsum_wait(). */
GRADSUM_API gradsum_status gradsum_stream_wait(gradsum_handle *handle, void *stream);

/* Frees the handle, which may be NULL. An unfinished operation goes on, and keeps its buffers. */
GRADSUM_API void gradsum_release(gradsum_handle *handle);

#ifdef __cplusplus
}
#endif

#endif
