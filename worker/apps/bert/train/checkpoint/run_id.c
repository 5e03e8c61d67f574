#include "worker/apps/bert/train/checkpoint/run_id.h"

#include <inttypes.h>
#include <stdlib.h>
#include <sys/random.h>

#include "worker/apps/bert/hub/folder.h"
#include "worker/apps/bert/train/checkpoint/storage.h"
#include "worker/apps/bert/train/output/metrics.h"

uint64_t run_id_read(const char *folder)
{
    char path[PATH_MAX], text[32] = "";
    FILE *file =
        path_join(path, folder, RUN_ID_FILE, &(struct error){0}) ? NULL : fopen(path, "re");
    if (!file)
        return 0;
    text[fread(text, 1, sizeof text - 1, file)] = '\0';
    fclose(file);
    return strtoull(text, NULL, 16);
}

enum status run_id_write(const char *folder, uint64_t id, struct error *error)
{
    char text[32];
    int length = snprintf(text, sizeof text, "%016" PRIx64 "\n", id);
    return file_save(folder, RUN_ID_FILE, text, (size_t)length, error);
}

enum status run_id_ensure(const char *folder, uint64_t *id, struct error *error)
{
    *id = run_id_read(folder);
    if (*id)
        return STATUS_OK;
    if (getrandom(id, sizeof *id, 0) != sizeof *id)
        return FAIL_ERRNO(error, "cannot get random bytes");
    return run_id_write(folder, *id, error);
}

bool run_folder_is_unused(const char *folder)
{
    int64_t step;
    storage_latest_before(folder, INT64_MAX, &step, &(struct error){0});
    return step == 0 && !folder_has(folder, METRICS_FILE) && !folder_has(folder, WEIGHTS_FILE);
}
