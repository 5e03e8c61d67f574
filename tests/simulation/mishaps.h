/* What befalls a job once it has assembled. */
#pragma once

/* Call it after every event, so that mishaps strike where most is going on. */
void mishaps_consider(void);
