/* xxHash, compiled into its callers: for keys as short as words a call costs more than the hash. */
#pragma once

#ifndef __clang_analyzer__
#define XXH_INLINE_ALL
#endif
#include <xxhash.h>
