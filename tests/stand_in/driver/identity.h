/* Facts that hold for every device. */
#pragma once

/* The device's number takes the place of the final zero. */
#define UUID_PREFIX "stand-in device"

enum { FIRST_BUS = 0x10, THREADS_PER_MULTIPROCESSOR = 1024 };
