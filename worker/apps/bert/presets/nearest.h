/* Finds the known name that a mistyped one most likely stands for. */
#pragma once

/* Set `typed`, zero the rest, and offer each known name. */
struct nearest {
    const char *typed;
    const char *best; /* the first of the nearest so far */
    int distance;
};

void nearest_offer(struct nearest *nearest, const char *name);
