/* Runs a target without libFuzzer, on every file in the folders that it is given. Those named
 * good-* must be accepted and those named bad-* refused, so that seeds cannot go stale unnoticed.
 */
#include <dirent.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "tests/fuzz/rig/fuzz.h"

static void replay(DIR *folder, const char *name)
{
    int fd = openat(dirfd(folder), name, O_RDONLY | O_CLOEXEC);
    struct stat facts;
    REQUIRE(fd >= 0 && fstat(fd, &facts) == 0);
    size_t size = (size_t)facts.st_size;
    uint8_t *bytes = malloc(max_u64(size, 1));
    REQUIRE(bytes && read(fd, bytes, size) == facts.st_size);
    close(fd);

    fprintf(stderr, "== %s\n", name);
    bool was_accepted = fuzz_afresh((struct input){bytes, size});
    if (fuzz_skipped)
        fprintf(stderr, "skipped: %s\n", fuzz_skipped);
    else
        REQUIRE(was_accepted ? strstr(name, "bad-") != name : strstr(name, "good-") != name);
    free(bytes);
}

int main(int argc, char **argv)
{
    int count = 0;
    for (int i = 1; i < argc; i++) {
        DIR *folder = opendir(argv[i]);
        REQUIRE(folder);
        for (const struct dirent *entry; (entry = readdir(folder));) {
            if (entry->d_name[0] == '.')
                continue;
            replay(folder, entry->d_name);
            count++;
        }
        closedir(folder);
    }
    printf("replayed %d inputs\n", count);
    return count == 0;
}
