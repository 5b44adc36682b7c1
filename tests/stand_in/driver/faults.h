/* Turns the signals of bad accesses into messages. */
#pragma once

/* Called on the engine's thread. */
void explain_faults(void);
