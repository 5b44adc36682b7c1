/* The library's own threads. */
#pragma once

#include <pthread.h>

#include "base/common.h"

/* Starts a thread that blocks every signal, so that the program's handlers never run on it. */
cliq_status cq_thread_start(const char *name, void *(*run)(void *), void *argument, pthread_t *thread);
