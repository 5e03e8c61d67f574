#include "common/launch/gpus.h"

#include <dlfcn.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "common/base/parse.h"

/* A cold driver takes some seconds for each GPU. */
static const int driver_timeout_ms = 120 * 1000;

/* Only the driver knows what CUDA_VISIBLE_DEVICES, CUDA_DEVICE_ORDER, MIG and cgroups leave. */
static void ask_driver(struct gpus *gpus)
{
    void *driver = dlopen("libcuda.so.1", RTLD_LAZY);
    if (!driver)
        return;
    int (*init)(unsigned) = dlsym(driver, "cuInit");
    int (*get_count)(int *) = dlsym(driver, "cuDeviceGetCount");
    int (*get_device)(int *, int) = dlsym(driver, "cuDeviceGet");
    int (*get_bus_id)(char *, int, int) = dlsym(driver, "cuDeviceGetPCIBusId");
    int count = 0;
    if (!init || !get_count || !get_device || !get_bus_id || init(0) != 0 || get_count(&count) != 0)
        return;

    gpus->count = count < MAX_LOCAL_SIZE ? count : MAX_LOCAL_SIZE;
    for (int i = 0; i < gpus->count; i++) {
        int device = 0;
        if (get_device(&device, i) == 0)
            get_bus_id(gpus->bus_ids[i], sizeof gpus->bus_ids[i], device);
    }
}

/* The driver starts threads, and can hang, so it gets a process of its own. */
static bool ask_driver_apart(struct gpus *gpus)
{
    int answer[2];
    if (pipe(answer) != 0)
        return false;
    pid_t pid = fork();
    if (pid == 0) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        ask_driver(gpus);
        _exit(write(answer[1], gpus, sizeof *gpus) < 0);
    }
    close(answer[1]);
    struct pollfd source = {.fd = answer[0], .events = POLLIN};
    bool answered = pid > 0 && poll(&source, 1, driver_timeout_ms) == 1 &&
                    read(answer[0], gpus, sizeof *gpus) == sizeof *gpus;
    close(answer[0]);
    if (pid > 0) {
        kill(pid, SIGKILL);
        waitpid(pid, NULL, answered ? 0 : WNOHANG);
    }
    return answered;
}

static int item_count(const char *list)
{
    int count = 0;
    while (*(list += strspn(list, ", "))) {
        list += strcspn(list, ",");
        count++;
    }
    return count;
}

/* 0 unless NVIDIA_VISIBLE_DEVICES is a list. Kubernetes sets it to "void" or to a path when it
 * hands GPUs over by other means. */
static int listed_count(void)
{
    static const char *const words[] = {"all", "none", "void", NULL};
    const char *list = getenv("NVIDIA_VISIBLE_DEVICES");
    int word = 0;
    return !list || list[0] == '/' || parse_choice(list, words, &word) ? 0 : item_count(list);
}

void gpus_find(struct gpus *gpus)
{
    *gpus = (struct gpus){0};
    if (!ask_driver_apart(gpus)) {
        log_warning("the NVIDIA driver did not say how many GPUs there are; assuming none");
        gpus->count = 0;
    }
    int listed = listed_count();
    if (listed > 0 && listed < gpus->count)
        gpus->count = listed;
}

int gpus_process_count(const struct gpus *gpus)
{
    if (gpus->count > 0)
        return gpus->count;
    const char *visible = getenv("CUDA_VISIBLE_DEVICES");
    int count = listed_count();
    if (visible && item_count(visible) < count)
        count = item_count(visible);
    return (int)clamp_u64((uint64_t)count, 1, MAX_LOCAL_SIZE);
}

void gpus_name(int index, char *name, size_t size)
{
    const char *list = getenv("CUDA_VISIBLE_DEVICES");
    for (int i = 0; list && i < index; i++) {
        list = strchr(list, ',');
        list = list ? list + 1 : NULL;
    }
    if (list)
        snprintf(name, size, "%.*s", (int)strcspn(list, ","), list);
    else
        snprintf(name, size, "%d", index);
}
