/* The stand-in's libnvidia-ml.so.1, which knows only the state of the fabric. nvml.h is not part of every
 * CUDA installation. */
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "stand_in/driver/identity.h"

enum { SUCCESS = 0, UNINITIALIZED = 1, NOT_FOUND = 6, VERSION_MISMATCH = 25 };
enum { FABRIC_NOT_SUPPORTED = 0, FABRIC_COMPLETED = 3 };

struct fabric_info {
    unsigned version;
    unsigned char cluster[16];
    int status;
    unsigned clique;
    unsigned char state;
    unsigned health;
};

int nvmlInit_v2(void);
int nvmlShutdown(void);
const char *nvmlErrorString(int result);
int nvmlDeviceGetHandleByUUID(const char *uuid, void **device);
int nvmlDeviceGetGpuFabricInfoV(const void *device, struct fabric_info *info);

static atomic_int users;

int nvmlInit_v2(void) {
    users++;
    return SUCCESS;
}

int nvmlShutdown(void) {
    return users-- > 0 ? SUCCESS : UNINITIALIZED;
}

const char *nvmlErrorString(int result) {
    return result == SUCCESS ? "Success" : "an error of the stand-in";
}

/* The devices are all alike, so one handle serves. */
int nvmlDeviceGetHandleByUUID(const char *uuid, void **device) {
    char prefix[48] = "GPU";
    for (size_t i = 0; i < strlen(UUID_PREFIX); i++)
        snprintf(prefix + strlen(prefix), 4, "%s%02x", i == 0 || (i >= 4 && i <= 10 && i % 2 == 0) ? "-" : "",
                 UUID_PREFIX[i]);
    *device = &users;
    if (users <= 0)
        return UNINITIALIZED;
    return strncmp(uuid, prefix, strlen(prefix)) == 0 && strlen(uuid) == strlen(prefix) + 2 ? SUCCESS
                                                                                            : NOT_FOUND;
}

int nvmlDeviceGetGpuFabricInfoV(const void *device, struct fabric_info *info) {
    const char *fabric = getenv("STAND_IN_FABRIC");
    const char *clique = getenv("STAND_IN_CLIQUE");
    if (users <= 0 || device != &users)
        return UNINITIALIZED;
    if (info->version != (2 << 24 | sizeof *info))
        return VERSION_MISMATCH;
    *info = (struct fabric_info){
        info->version, "one cluster", SUCCESS, clique ? (unsigned)strtoul(clique, NULL, 10) : 1,
        fabric && strcmp(fabric, "absent") == 0 ? FABRIC_NOT_SUPPORTED : FABRIC_COMPLETED};
    return SUCCESS;
}
