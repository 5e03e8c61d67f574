/* Takes the place of verbs.c where the verbs headers are missing. */
#include "tests/fuzz/targets/offers/peer.h"

const struct peer verbs_peer = {0};
