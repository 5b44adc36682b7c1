/* The environment of `cliq run --nccl`. */
#pragma once

/* These end the program if they fail. */
void preload_drop_in(void);
/* Names a free port on loopback, unless the user has named a place. */
void set_torch_store(void);

void set_torch_ranks(int rank, int ranks);
