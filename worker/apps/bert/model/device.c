#include "worker/apps/bert/model/device.h"

#include <stddef.h>

const char *const bert_device_names[] = {"auto", "cpu", "cuda", NULL};
const char *const bert_precision_names[] = {"auto", "fp32", "bf16", "fp16", NULL};
