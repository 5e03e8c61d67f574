/* An event file is a run of records, each a protobuf Event between a length and checksums. */
#include "worker/bert/train/output/events.h"

#include <assert.h>
#include <dirent.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "common/base/files.h"

#define FILE_PREFIX "events.out.tfevents."
#define FILE_VERSION "brain.Event:2"

/* A field's first byte: its number in TensorBoard's event.proto or summary.proto, and its type. */
enum field {
    EVENT_WALL_TIME = 1 << 3 | 1,
    EVENT_STEP = 2 << 3 | 0,
    EVENT_FILE_VERSION = 3 << 3 | 2,
    EVENT_SUMMARY = 5 << 3 | 2,
    EVENT_SESSION_LOG = 7 << 3 | 2,
    SESSION_STATUS = 1 << 3 | 0,
    SUMMARY_VALUE = 1 << 3 | 2,
    VALUE_TAG = 1 << 3 | 2,
    VALUE_SIMPLE = 2 << 3 | 5,
};

enum {
    SESSION_START = 1
};

struct message {
    uint8_t bytes[256];
    size_t length;
};

static void put(struct message *message, const void *bytes, size_t length)
{
    assert(message->length + length <= sizeof message->bytes);
    memcpy(message->bytes + message->length, bytes, length);
    message->length += length;
}

static void put_fixed(struct message *message, enum field field, const void *bytes, size_t length)
{
    put(message, &(uint8_t){field}, 1);
    put(message, bytes, length);
}

static void put_integer(struct message *message, enum field field, uint64_t value)
{
    put(message, &(uint8_t){field}, 1);
    for (; value >= 0x80; value >>= 7)
        put(message, &(uint8_t){(uint8_t)(value | 0x80)}, 1);
    put(message, &(uint8_t){(uint8_t)value}, 1);
}

static void put_counted(struct message *message, enum field field, const void *bytes, size_t length)
{
    put_integer(message, field, length);
    put(message, bytes, length);
}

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

static enum status write_checked(struct events *events, const void *bytes, size_t length,
                                 struct error *error)
{
    uint32_t sum = checksum(bytes, length);
    if (fwrite(bytes, length, 1, events->stream) != 1 ||
        fwrite(&sum, sizeof sum, 1, events->stream) != 1)
        return FAIL_ERRNO(error, "cannot write %s", events->path);
    return STATUS_OK;
}

static enum status write_event(struct events *events, int64_t step, enum field field,
                               const void *bytes, size_t length, struct error *error)
{
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    double wall_time = (double)now.tv_sec + (double)now.tv_nsec / 1e9;
    struct message event = {0};
    put_fixed(&event, EVENT_WALL_TIME, &wall_time, sizeof wall_time);
    put_integer(&event, EVENT_STEP, (uint64_t)step);
    put_counted(&event, field, bytes, length);
    TRY(write_checked(events, &(uint64_t){event.length}, sizeof(uint64_t), error));
    return write_checked(events, event.bytes, event.length, error);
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
    TRY(write_event(events, 0, EVENT_FILE_VERSION, FILE_VERSION, strlen(FILE_VERSION), error));

    /* A first run says so too, since TensorBoard purges only from the second start that it sees. */
    struct message session = {0};
    put_integer(&session, SESSION_STATUS, SESSION_START);
    TRY(write_event(events, first_step, EVENT_SESSION_LOG, session.bytes, session.length, error));
    return events_flush(events, error);
}

enum status events_write(struct events *events, const char *tag, int64_t step, double value,
                         struct error *error)
{
    struct message point = {0}, summary = {0};
    put_counted(&point, VALUE_TAG, tag, strlen(tag));
    put_fixed(&point, VALUE_SIMPLE, &(float){(float)value}, sizeof(float));
    put_counted(&summary, SUMMARY_VALUE, point.bytes, point.length);
    return write_event(events, step, EVENT_SUMMARY, summary.bytes, summary.length, error);
}

enum status events_flush(struct events *events, struct error *error)
{
    if (fflush(events->stream) != 0)
        return FAIL_ERRNO(error, "cannot write %s", events->path);
    return STATUS_OK;
}

void events_close(struct events *events)
{
    if (events->stream)
        fclose(events->stream);
    events->stream = NULL;
}
