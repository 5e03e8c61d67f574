#include "worker/apps/bert/presets/nearest.h"

#include <ctype.h>
#include <stdbool.h>
#include <string.h>

#include "common/base/util.h"

enum {
    COMPARED_BYTES = 64,
    /* A letter left out, unless the first, counts for little, so that "lr" finds "learning-rate".
     */
    OMISSION = 1,
    MISTAKE = 10,
};

static bool alike(char a, char b)
{
    return tolower((unsigned char)a) == tolower((unsigned char)b) ||
           (strchr("-_", a) && strchr("-_", b));
}

/* The cost of the slips that turn `name` into `typed`; swapping two neighbours is one. */
static int edit_distance(const char *typed, const char *name)
{
    size_t rows = strnlen(typed, COMPARED_BYTES), columns = strnlen(name, COMPARED_BYTES);
    uint64_t cost[COMPARED_BYTES + 1][COMPARED_BYTES + 1];
    for (size_t j = 0; j <= columns; j++)
        cost[0][j] = j ? MISTAKE + j * OMISSION : 0;
    for (size_t i = 1; i <= rows; i++) {
        cost[i][0] = i * MISTAKE;
        for (size_t j = 1; j <= columns; j++) {
            uint64_t best =
                cost[i - 1][j - 1] + (alike(typed[i - 1], name[j - 1]) ? 0 : MISTAKE + OMISSION);
            best = min_u64(best, min_u64(cost[i - 1][j] + MISTAKE, cost[i][j - 1] + OMISSION));
            if (i > 1 && j > 1 && alike(typed[i - 1], name[j - 2]) &&
                alike(typed[i - 2], name[j - 1]))
                best = min_u64(best, cost[i - 2][j - 2] + MISTAKE);
            cost[i][j] = best;
        }
    }
    return (int)cost[rows][columns];
}

void nearest_offer(struct nearest *nearest, const char *name)
{
    int distance = edit_distance(nearest->typed, name);
    if (!nearest->best || distance < nearest->distance) {
        nearest->best = name;
        nearest->distance = distance;
    }
}
