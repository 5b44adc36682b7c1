/* The library's kernels, compiled for the host. */
#include "device/kernels/kernels.cu" /* NOLINT(bugprone-suspicious-include) */
