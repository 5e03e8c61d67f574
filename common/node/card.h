/* A launcher's card tells `gradsum status` where its job's scheduler is, and the secret. It lives
 * in the launcher's memory, so no secret reaches a disk or outlasts the job. A folder of the user's
 * own holds a link to it through /proc, named by the launcher's process id. Under another
 * launcher than gradsum's, the rank that hosts the scheduler keeps the card. */
#pragma once

#include "common/control/message.h"

enum {
    MAX_CARDS = 64
};

struct card {
    uint32_t format;
    int32_t launcher;
    char endpoint[ENDPOINT_SIZE];
    char command[96];
    struct secret secret;
};

/* Replaces this process's earlier card. A failure is only logged, at that level. */
void card_publish(const struct settings *settings, char *const *words, enum log_level level);
void card_withdraw(void);

/* Gives the number of this user's cards. Links that killed launchers have left are removed. */
int cards_find(struct card cards[MAX_CARDS]);
