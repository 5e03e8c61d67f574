/* Brings a checkpoint from the machine that rescued it to rank 0, file by file, over the job's own
 * connections. All that follows, from --resume to --overwrite, then treats it as any other. */
#include <dirent.h>
#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/base/log.h"
#include "worker/apps/bert/hub/folder.h"
#include "worker/apps/bert/train/checkpoint/run_id.h"
#include "worker/apps/bert/train/checkpoint/storage.h"
#include "worker/apps/bert/train/recovery/rescue.h"

#define PIECE_BYTES (4 * MIB)

struct latest {
    int64_t step; /* 0 without a checkpoint */
    uint64_t run_id;
};

/* What a rank finds at its --output. */
struct output_state {
    struct latest in_output, rescued;
    bool output_is_unused;
};

struct transfer {
    struct job *job;
    int sender;
    struct latest latest;
    bool is_rescued;     /* or else it is in the sender's output folder itself */
    char from[PATH_MAX]; /* the sender's checkpoint */
    char to[PATH_MAX];   /* rank 0's draft */
    char *piece;
};

struct file_header {
    char name[NAME_MAX + 1]; /* empty after the last file */
    uint64_t size;
};

static enum status copy_pieces(const struct transfer *transfer, FILE *from, struct new_file *to,
                               uint64_t size, struct error *error)
{
    for (uint64_t done = 0; done < size; done += PIECE_BYTES) {
        size_t count = min_u64(size - done, PIECE_BYTES);
        if (from && fread(transfer->piece, 1, count, from) != count)
            return FAIL(error, STATUS_SYSTEM, "cannot read all of %s", transfer->from);
        TRY(job_broadcast_from(transfer->job, transfer->sender, transfer->piece, count, error));
        if (to->stream)
            TRY(new_file_write(to, transfer->piece, count, error));
    }
    return STATUS_OK;
}

/* `from` is the sender's alone. */
static enum status copy_file(const struct transfer *transfer, struct file_header *header,
                             FILE *from, struct error *error)
{
    TRY(job_broadcast_from(transfer->job, transfer->sender, header, sizeof *header, error));
    header->name[NAME_MAX] = '\0';
    if (!header->name[0])
        return STATUS_OK;
    struct new_file to = {0};
    if (transfer->job->rank == 0)
        TRY(new_file_open(&to, transfer->to, basename(header->name), error));
    return new_file_close(&to, copy_pieces(transfer, from, &to, header->size, error), error);
}

static enum status send_file(const struct transfer *transfer, const char *name, struct error *error)
{
    char path[PATH_MAX];
    struct stat facts;
    TRY(path_join(path, transfer->from, name, error));
    if (stat(path, &facts) != 0 || !S_ISREG(facts.st_mode))
        return STATUS_OK;
    FILE *from = fopen(path, "rbe");
    if (!from)
        return FAIL_ERRNO(error, "cannot read %s", path);
    struct file_header header = {.size = (uint64_t)facts.st_size};
    snprintf(header.name, sizeof header.name, "%s", name);
    enum status status = copy_file(transfer, &header, from, error);
    fclose(from);
    return status;
}

static enum status send_files(const struct transfer *transfer, struct error *error)
{
    DIR *listing = opendir(transfer->from);
    if (!listing)
        return FAIL_ERRNO(error, "cannot list the folder %s", transfer->from);
    enum status status = STATUS_OK;
    for (const struct dirent *entry; !status && (entry = readdir(listing));)
        status = send_file(transfer, entry->d_name, error);
    closedir(listing);
    return status ? status : copy_file(transfer, &(struct file_header){0}, NULL, error);
}

static enum status copy_files(const struct transfer *transfer, struct error *error)
{
    if (transfer->job->rank == transfer->sender)
        return send_files(transfer, error);
    struct file_header header = {0};
    do
        TRY(copy_file(transfer, &header, NULL, error));
    while (header.name[0]);
    return STATUS_OK;
}

static enum status receive(struct transfer *transfer, const char *output, struct error *error)
{
    fprintf(stderr, "fetching the checkpoint of step %" PRId64 ", which rank %d has rescued\n",
            transfer->latest.step, transfer->sender);
    TRY(run_id_write(output, transfer->latest.run_id, error));
    TRY(storage_begin(transfer->to, output, 0, error));
    return storage_finish(output, transfer->to, transfer->latest.step, copy_files(transfer, error),
                          error);
}

static enum status receive_alone(struct transfer *transfer, const char *output, struct error *error)
{
    int lock = -1;
    TRY(folder_make(output, error));
    enum status status = folder_lock(output, &lock, error);
    if (!status)
        status = receive(transfer, output, error);
    if (lock >= 0)
        close(lock);
    return status;
}

/* The barrier keeps the original until the copy is safe. */
static enum status move_to_rank_0(struct transfer *transfer, const char *output, const char *apart,
                                  struct error *error)
{
    TRY(storage_path(transfer->from, transfer->is_rescued ? apart : output, transfer->latest.step,
                     error));
    if (!(transfer->piece = malloc(PIECE_BYTES)))
        return FAIL_MEMORY(error, "a rescued checkpoint");
    enum status status = transfer->job->rank == 0 ? receive_alone(transfer, output, error)
                                                  : copy_files(transfer, error);
    free(transfer->piece);
    return status ? status : job_barrier(transfer->job, error);
}

static void consider(struct transfer *transfer, int rank, struct latest found, bool is_rescued)
{
    if (found.step <= transfer->latest.step)
        return;
    transfer->sender = rank;
    transfer->latest = found;
    transfer->is_rescued = is_rescued;
}

/* The sender is -1 if rank 0's output has the latest step of the run that is in it. Only an elastic
 * job leaves checkpoints in other ranks' output folders, and its first rank 0 may be gone. */
static enum status choose_sender(struct transfer *transfer, const struct output_state *own,
                                 bool resumes, struct error *error)
{
    void *all;
    TRY(job_gather(transfer->job, own, sizeof *own, &all, error));
    const struct output_state *ranks = all;
    uint64_t run_id = ranks[0].in_output.run_id;
    bool takes_any = ranks[0].output_is_unused && resumes && job_is_elastic(transfer->job);
    transfer->sender = -1;
    transfer->latest = ranks[0].in_output;
    for (int rank = 0; rank < transfer->job->size; rank++) {
        struct latest rescued = ranks[rank].rescued, in_output = ranks[rank].in_output;
        if (in_output.run_id && (takes_any || in_output.run_id == run_id))
            consider(transfer, rank, in_output, false);
        if (ranks[0].output_is_unused || rescued.run_id == run_id)
            consider(transfer, rank, rescued, true);
    }
    free(all);
    return STATUS_OK;
}

/* Several ranks may see this folder. */
static enum status remove_rescued(const char *apart, struct error *error)
{
    int lock = storage_lock(apart, STORAGE_SAVE_SECONDS);
    enum status status = lock < 0 ? STATUS_OK : storage_prune(apart, 0, error);
    if (!status && lock >= 0)
        status = folder_visit(apart, RUN_ID_FILE, path_remove, error);
    storage_unlock(apart, lock);
    rmdir(apart);
    return status;
}

/* It may be the only copy of that run's last steps. Another rank may have renamed it already. */
static enum status set_rescued_aside(const char *apart, struct latest rescued, struct error *error)
{
    char aside[PATH_MAX + 64];
    snprintf(aside, sizeof aside, "%s-%016" PRIx64 "-%" PRId64, apart, rescued.run_id,
             rescued.step);
    if (rename(apart, aside) != 0)
        return errno == ENOENT ? STATUS_OK
                               : FAIL_ERRNO(error, "cannot rename %s to %s", apart, aside);
    log_warning("%s is of another run than rank 0's output folder, so it is now %s", apart, aside);
    return STATUS_OK;
}

/* Only rank 0 needs its folder to be readable, and says so when it opens it. */
static struct latest find_latest(const char *folder)
{
    struct latest latest = {.run_id = run_id_read(folder)};
    storage_latest_before(folder, INT64_MAX, &latest.step, &(struct error){0});
    return latest;
}

enum status rescue_hand_over(struct job *job, const struct train_options *options,
                             struct error *error)
{
    const char *output = options->output;
    char apart[PATH_MAX];
    TRY(path_join(apart, output, RESCUE_FOLDER, error));
    const struct output_state own = {find_latest(output), find_latest(apart),
                                     run_folder_is_unused(output)};

    struct transfer transfer = {.job = job};
    TRY(choose_sender(&transfer, &own, options->resume, error));
    if (transfer.sender >= 0)
        TRY(move_to_rank_0(&transfer, output, apart, error));
    if (own.rescued.step == 0)
        return STATUS_OK;
    return own.rescued.run_id == transfer.latest.run_id
               ? remove_rescued(apart, error)
               : set_rescued_aside(apart, own.rescued, error);
}
