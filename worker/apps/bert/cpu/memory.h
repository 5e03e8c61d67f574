/* Memory for matrices. */
#pragma once

#include <stdint.h>

/* Aligned to 256 bytes, and in huge pages where it is large enough and the system grants them. NULL
 * when there is too little. free() releases it. */
void *memory_allocate(uint64_t bytes);
