#include "tests/fuzz/rig/fuzz.h"

#include <dirent.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define SEPARATOR "\n=====\n"

static char folder[] = "/dev/shm/gradsum-fuzz-XXXXXX";
static DIR *listing;

const char *fuzz_skipped;

void fuzz_fail(const char *condition, const char *file, int line)
{
    fprintf(stderr, "%s:%d: check failed: %s\n", file, line, condition);
    abort();
}

bool accepted(enum status status, const struct error *error)
{
    if (status != STATUS_OK)
        REQUIRE(error->status == status && error->message[0] != '\0');
    return status == STATUS_OK;
}

struct input take_bytes(struct input *input, size_t most)
{
    struct input taken = {input->bytes, min_u64(most, input->size)};
    input->bytes += taken.size;
    input->size -= taken.size;
    return taken;
}

uint8_t take_byte(struct input *input)
{
    struct input taken = take_bytes(input, 1);
    return taken.size ? taken.bytes[0] : 0;
}

void take_into(struct input *input, void *place, size_t size)
{
    struct input taken = take_bytes(input, size);
    memcpy(memset(place, 0, size), taken.bytes, taken.size);
}

struct input take_part(struct input *input)
{
    const uint8_t *end = memmem(input->bytes, input->size, SEPARATOR, strlen(SEPARATOR));
    struct input part = take_bytes(input, end ? (size_t)(end - input->bytes) : input->size);
    take_bytes(input, strlen(SEPARATOR));
    return part;
}

char *copy_of(struct input input)
{
    char *copy = calloc(input.size + 1, 1);
    REQUIRE(copy);
    return memcpy(copy, input.bytes, input.size);
}

uint64_t digest_of(const void *bytes, size_t size)
{
    uint64_t digest = size;
    for (size_t i = 0; i < size; i++)
        digest = digest * 1000003 + ((const volatile uint8_t *)bytes)[i];
    return digest;
}

static void empty_folder(DIR *emptied)
{
    rewinddir(emptied);
    for (const struct dirent *entry; (entry = readdir(emptied));) {
        bool is_folder = entry->d_type == DT_DIR;
        if (is_folder && entry->d_name[0] == '.')
            continue;
        if (is_folder) {
            DIR *inner = fdopendir(openat(dirfd(emptied), entry->d_name, O_RDONLY | O_CLOEXEC));
            REQUIRE(inner);
            empty_folder(inner);
            closedir(inner);
        }
        REQUIRE(unlinkat(dirfd(emptied), entry->d_name, is_folder ? AT_REMOVEDIR : 0) == 0);
    }
}

static void remove_folder(void)
{
    empty_folder(listing);
    closedir(listing);
    rmdir(folder);
}

const char *scratch_folder(void)
{
    if (!listing) {
        REQUIRE(mkdtemp(folder));
        listing = opendir(folder);
        REQUIRE(listing && atexit(remove_folder) == 0);
    }
    return folder;
}

const char *scratch_write(const char *name, struct input content)
{
    static char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%s", scratch_folder(), name);
    FILE *file = fopen(path, "we");
    REQUIRE(file && fwrite(content.bytes, 1, content.size, file) == content.size);
    REQUIRE(fclose(file) == 0);
    return path;
}

bool fuzz_afresh(struct input input)
{
    if (listing)
        empty_folder(listing);
    fuzz_skipped = NULL;
    return fuzz(input);
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size)
{
    fuzz_afresh((struct input){size ? bytes : (const uint8_t *)"", size});
    return 0;
}
