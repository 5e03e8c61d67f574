/* The one question that gradsum has for the TCPStore which torchrun keeps for its processes. */
#pragma once

#include "common/base/thread.h"
#include "common/settings/settings.h"

/* Every process offers a random secret, and all take the first that reached the store. */
enum status torch_store_agree_secret(struct settings *settings, struct interrupt interrupt,
                                     struct error *error);
