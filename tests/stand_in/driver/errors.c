/* The names of the errors that the stand-in returns, or that tests plan. */
#include "core.h"

// clang-format off
#define EACH_ERROR(X)                                                                                        \
    X(INVALID_VALUE) X(OUT_OF_MEMORY) X(NOT_INITIALIZED) X(NO_DEVICE) X(INVALID_DEVICE) X(INVALID_IMAGE)     \
    X(INVALID_CONTEXT) X(MAP_FAILED) X(NO_BINARY_FOR_GPU) X(PEER_ACCESS_UNSUPPORTED) X(OPERATING_SYSTEM)     \
    X(INVALID_HANDLE) X(ILLEGAL_STATE) X(NOT_FOUND) X(NOT_READY) X(ILLEGAL_ADDRESS)                          \
    X(LAUNCH_OUT_OF_RESOURCES) X(PEER_ACCESS_ALREADY_ENABLED) X(PEER_ACCESS_NOT_ENABLED) X(TOO_MANY_PEERS)   \
    X(HOST_MEMORY_ALREADY_REGISTERED) X(HOST_MEMORY_NOT_REGISTERED) X(LAUNCH_FAILED) X(NOT_PERMITTED)        \
    X(NOT_SUPPORTED) X(SYSTEM_NOT_READY) X(STREAM_CAPTURE_UNSUPPORTED) X(STREAM_CAPTURE_INVALIDATED)         \
    X(STREAM_CAPTURE_MERGE) X(STREAM_CAPTURE_UNMATCHED) X(STREAM_CAPTURE_UNJOINED)                           \
    X(STREAM_CAPTURE_ISOLATION) X(STREAM_CAPTURE_IMPLICIT) X(CAPTURED_EVENT) X(UNKNOWN)
// clang-format on

#define NAME(error)                                                                                          \
    case CUDA_ERROR_##error: return "CUDA_ERROR_" #error;

static const char *name_of(CUresult error) {
    switch (error) {
        EACH_ERROR(NAME)
    case CUDA_SUCCESS: return "CUDA_SUCCESS";
    default: return NULL;
    }
}

CUresult cuGetErrorName(CUresult error, const char **name) {
    *name = name_of(error);
    return *name ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuGetErrorString(CUresult error, const char **meaning) {
    *meaning = name_of(error) ? "from the stand-in driver" : NULL;
    return *meaning ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}
