/* Text on its way to ids: a byte of flags, a vocabulary's file, and a file of text in any format.
 * The text is read twice, and must give the same ids however it is cut or packed. */
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#include <zlib.h>

#include "tests/fuzz/rig/fuzz.h"
#include "worker/apps/bert/data/prepare/input/chunk.h"
#include "worker/apps/bert/data/prepare/input/formats/reader.h"
#include "worker/apps/bert/data/prepare/sentences.h"
#include "worker/apps/bert/text/splitter.h"
#include "worker/apps/bert/text/vocabulary.h"

enum {
    CASED = 1,
    PACKED = 2,
};

struct reading {
    const struct vocabulary *vocabulary;
    struct splitter *splitter;
    bool has_begun;
    uint64_t digest;
};

static size_t most_read = SIZE_MAX;

/* As from a pipe. */
WRAP(ssize_t, read)(int fd, void *bytes, size_t room)
{
    return __real_read(fd, bytes, min_u64(room, most_read));
}

static enum status encode(void *user, const struct line *line, struct error *error)
{
    (void)error;
    struct reading *reading = user;
    REQUIRE(utf8_valid_length(line->text, line->length) == line->length);
    REQUIRE(strchr("\n", line->text[line->length]));
    struct sentence_finder finder = {0};
    splitter_start(reading->splitter, line);
    for (struct word word; splitter_next(reading->splitter, &word);) {
        uint32_t ids[WORD_MAX_CHARACTERS];
        size_t count = vocabulary_encode(reading->vocabulary, &word, ids);
        REQUIRE(count >= 1 && count <= WORD_MAX_CHARACTERS);
        for (size_t i = 0; i < count; i++)
            REQUIRE(ids[i] < reading->vocabulary->size);
        reading->digest = reading->digest * 31 + digest_of(ids, count * sizeof *ids) +
                          sentence_starts(&finder, &word) + line->number;
    }
    return STATUS_OK;
}

static enum status collect(void *user, const struct line *line, struct error *error)
{
    return chunk_add(user, line, error);
}

static enum status read_text(const char *path, struct reading *reading, struct error *error)
{
    const struct prepare_options options = {0};
    struct chunk chunk = {.name = "text", .field = prepare_field(&options)};
    struct input_reader reader = input_reader_make(NULL, &options, collect, &chunk);
    enum status status =
        input_read(&reader, &(struct input_file){.name = "text", .path = (char *)path}, error);
    chunk.format = reader.format;
    reading->has_begun = reader.format != FORMAT_UNKNOWN;
    if (!status)
        status = chunk_visit(&chunk, encode, reading, error);
    chunk_free(&chunk);
    input_reader_free(&reader);
    return status;
}

static void pack(const char *path, struct input text)
{
    gzFile file = gzopen(path, "wb1");
    REQUIRE(file && gzfwrite(text.bytes, 1, text.size, file) == text.size);
    REQUIRE(gzclose(file) == Z_OK);
}

static bool read_twice(const struct vocabulary *vocabulary, struct input text, uint8_t flags)
{
    static struct splitter splitters[2];
    struct splitter *splitter = &splitters[flags & CASED];
    struct error error;
    REQUIRE(splitter->scanner.known || splitter_init(splitter, flags & CASED, &error) == STATUS_OK);

    struct reading first = {vocabulary, .splitter = splitter}, second = first;
    const char *path = scratch_write("text", text);
    bool is_read = accepted(read_text(path, &first, &error), &error);
    bool may_be_packed = utf8_valid_length((const char *)text.bytes, text.size) < text.size ||
                         (text.size > 0 && text.bytes[0] == 0x1f);
    if (flags & PACKED && !may_be_packed)
        pack(path, text);
    most_read = 1 + flags / 4;
    bool is_reread = accepted(read_text(path, &second, &error), &error);
    most_read = SIZE_MAX;

    /* A pipe's format is judged as soon as it has given a line, and a file's by all at hand. */
    bool may_differ = (may_be_packed || memchr(text.bytes, '\n', text.size)) &&
                      first.has_begun != second.has_begun;
    REQUIRE(may_differ || (is_read == is_reread && (!is_read || first.digest == second.digest)));
    return is_read;
}

bool fuzz(struct input input)
{
    uint8_t flags = take_byte(&input);
    const char *path = scratch_write("vocab.txt", take_part(&input));
    struct vocabulary vocabulary;
    struct error error;
    bool is_read = accepted(vocabulary_read(&vocabulary, path, &error), &error);
    if (is_read) {
        vocabulary_warn(&vocabulary, path, flags & CASED);
        is_read = read_twice(&vocabulary, input, flags);
    }
    vocabulary_free(&vocabulary);
    return is_read;
}
