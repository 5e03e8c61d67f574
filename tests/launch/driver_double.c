/* The four calls of NVIDIA's driver that the launchers use, on a machine with GRADSUM_TEST_GPUS
 * GPUs. As with the real one, CUDA_VISIBLE_DEVICES hides some, and nothing works before cuInit. */
#include <stdio.h>
#include <stdlib.h>

#define EXPORTED __attribute__((visibility("default")))

enum {
    NOT_INITIALIZED = 3,
    NO_DEVICE = 100,
    INVALID_DEVICE = 101,
};

EXPORTED int cuInit(unsigned flags);
EXPORTED int cuDeviceGetCount(int *count);
EXPORTED int cuDeviceGet(int *device, int ordinal);
EXPORTED int cuDeviceGetPCIBusId(char *text, int size, int device);

static int visible_count;

int cuInit(unsigned flags)
{
    (void)flags;
    const char *installed = getenv("GRADSUM_TEST_GPUS");
    const char *visible = getenv("CUDA_VISIBLE_DEVICES");
    visible_count = installed ? (int)strtol(installed, NULL, 10) : 0;
    if (visible) {
        for (visible_count = *visible != '\0'; *visible; visible++)
            visible_count += *visible == ',';
    }
    return visible_count > 0 ? 0 : NO_DEVICE;
}

int cuDeviceGetCount(int *count)
{
    *count = visible_count;
    return visible_count > 0 ? 0 : NOT_INITIALIZED;
}

int cuDeviceGet(int *device, int ordinal)
{
    *device = ordinal;
    return ordinal < visible_count ? 0 : INVALID_DEVICE;
}

int cuDeviceGetPCIBusId(char *text, int size, int device)
{
    snprintf(text, (size_t)size, "FFFF:%02X:00.0", (unsigned)device);
    return device < visible_count ? 0 : INVALID_DEVICE;
}
