/* An event file is a run of records, each a protobuf Event between a length and checksums. */
#include "worker/apps/bert/train/output/events.h"

#include <assert.h>
#include <dirent.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "common/base/files.h"
#include "worker/apps/bert/train/output/event.pb-c.h"

#define FILE_PREFIX "events.out.tfevents."
#define FILE_VERSION "brain.Event:2"

/* CRC-32C, rotated and offset as the format asks. */
static uint32_t checksum(const void *bytes, size_t length)
{
    uint32_t crc = UINT32_MAX;
    for (size_t i = 0; i < length; i++) {
        crc ^= ((const uint8_t *)bytes)[i];
        for (int bit = 0; bit < 8; bit++)
            crc = crc >> 1 ^ (crc & 1) * 0x82f63b78;
    }
    crc = ~crc;
    return (crc >> 15 | crc << 17) + 0xa282ead8;
}

/* The stream remembers a failure, for events_flush(). */
static void write_checked(struct events *events, const void *bytes, size_t length)
{
    uint32_t sum = checksum(bytes, length);
    fwrite(bytes, length, 1, events->stream);
    fwrite(&sum, sizeof sum, 1, events->stream);
}

static void write_event(struct events *events, Tensorboard__Event *event)
{
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    event->wall_time = (double)now.tv_sec + (double)now.tv_nsec / 1e9;
    uint8_t bytes[256];
    assert(tensorboard__event__get_packed_size(event) <= sizeof bytes);
    uint64_t length = tensorboard__event__pack(event, bytes);
    write_checked(events, &length, sizeof length);
    write_checked(events, bytes, length);
}

/* TensorBoard reads a folder's files in the order of their names, which hold the time. A new one
 * must come last even after a quick restart, or on a machine whose clock is behind. */
static uint64_t next_stamp(const char *folder)
{
    uint64_t stamp = (uint64_t)time(NULL);
    DIR *listing = opendir(folder);
    if (!listing)
        return stamp;
    for (const struct dirent *entry; (entry = readdir(listing));)
        if (starts_with(entry->d_name, FILE_PREFIX))
            stamp = max_u64(stamp, strtoull(entry->d_name + strlen(FILE_PREFIX), NULL, 10) + 1);
    closedir(listing);
    return stamp;
}

enum status events_open(struct events *events, const char *folder, int64_t first_step,
                        struct error *error)
{
    events->stream = NULL;
    TRY(folder_make(folder, error));
    char name[64];
    snprintf(name, sizeof name, FILE_PREFIX "%010" PRIu64 ".gradsum", next_stamp(folder));
    TRY(path_join(events->path, folder, name, error));
    events->stream = fopen(events->path, "wbxe");
    if (!events->stream)
        return FAIL_ERRNO(error, "cannot write %s", events->path);
    Tensorboard__Event event = TENSORBOARD__EVENT__INIT;
    event.what_case = TENSORBOARD__EVENT__WHAT_FILE_VERSION;
    event.file_version = FILE_VERSION;
    write_event(events, &event);

    /* A first run says so too, since TensorBoard purges only from the second start that it sees. */
    Tensorboard__SessionLog session = TENSORBOARD__SESSION_LOG__INIT;
    session.status = TENSORBOARD__SESSION_LOG__STATUS__START;
    event.step = first_step;
    event.what_case = TENSORBOARD__EVENT__WHAT_SESSION_LOG;
    event.session_log = &session;
    write_event(events, &event);
    return events_flush(events, error);
}

void events_write(struct events *events, const char *tag, int64_t step, double value)
{
    Tensorboard__Summary__Value point = TENSORBOARD__SUMMARY__VALUE__INIT, *points = &point;
    point.tag = (char *)tag;
    point.value_case = TENSORBOARD__SUMMARY__VALUE__VALUE_SIMPLE_VALUE;
    point.simple_value = (float)value;
    Tensorboard__Summary summary = TENSORBOARD__SUMMARY__INIT;
    summary.n_value = 1;
    summary.value = &points;
    Tensorboard__Event event = TENSORBOARD__EVENT__INIT;
    event.step = step;
    event.what_case = TENSORBOARD__EVENT__WHAT_SUMMARY;
    event.summary = &summary;
    write_event(events, &event);
}

enum status events_flush(struct events *events, struct error *error)
{
    if (fflush(events->stream) != 0 || ferror(events->stream))
        return FAIL_ERRNO(error, "cannot write %s", events->path);
    return STATUS_OK;
}

void events_close(struct events *events)
{
    if (events->stream)
        fclose(events->stream);
    events->stream = NULL;
}
