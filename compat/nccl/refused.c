/* What NCCL exports and cliq does not do. Programs link to these even if they never call them. None looks at
 * its arguments, which the caller clears up, so they are declared without any. */
#include "handles.h"

#define DEVICE_API "cliq lacks NCCL's device API; kernels can use its own, in cliq_device.h"
#define ONE_SIDED "cliq's one-sided operations are not offered through NCCL's API; use cliq_put_signal"
#define PARAMETERS "cliq has none of NCCL's parameters; `cliq settings` lists its own"

static ncclResult_t refuse(const char *call, const char *reason) {
    return conclude(call, FAIL(CLIQ_ERR_UNSUPPORTED, "not supported: %s", reason));
}

#define DEFINE(type, name, body)                                                                             \
    type name(void);                                                                                         \
    type name(void) {                                                                                        \
        body;                                                                                                \
    }                                                                                                        \
    PROFILED(name)

#define REFUSED(name, reason) DEFINE(ncclResult_t, name, return refuse(#name, reason))

REFUSED(ncclDevCommCreate, DEVICE_API);
REFUSED(ncclDevCommDestroy, DEVICE_API);
REFUSED(ncclGetLsaDevicePointer, DEVICE_API);
REFUSED(ncclGetLsaMultimemDevicePointer, DEVICE_API);
REFUSED(ncclGetMultimemDevicePointer, DEVICE_API);
REFUSED(ncclGetPeerDevicePointer, DEVICE_API);
REFUSED(ncclGetCftDeviceLeInfo, DEVICE_API);
REFUSED(ncclGetMultimemDeviceLeInfo, DEVICE_API);
REFUSED(ncclGetPeerDeviceLeInfo, DEVICE_API);
REFUSED(ncclGinBarrierCreateRequirement, DEVICE_API);
REFUSED(ncclGinInboxA2ACreateRequirement, DEVICE_API);
REFUSED(ncclGinOutboxCreateRequirement, DEVICE_API);
REFUSED(ncclLLA2ACreateRequirement, DEVICE_API);
REFUSED(ncclLsaBarrierCreateRequirement, DEVICE_API);

REFUSED(ncclPutSignal, ONE_SIDED);
REFUSED(ncclSignal, ONE_SIDED);
REFUSED(ncclWaitSignal, ONE_SIDED);

REFUSED(ncclCommMemStats, "cliq does not count a communicator's memory");

REFUSED(ncclParamBind, PARAMETERS);
REFUSED(ncclParamGet, PARAMETERS);
REFUSED(ncclParamGetAllParameterKeys, PARAMETERS);
REFUSED(ncclParamGetParameter, PARAMETERS);
REFUSED(ncclParamGetStr, PARAMETERS);
REFUSED(ncclParamGetI8, PARAMETERS);
REFUSED(ncclParamGetI16, PARAMETERS);
REFUSED(ncclParamGetI32, PARAMETERS);
REFUSED(ncclParamGetI64, PARAMETERS);
REFUSED(ncclParamGetU8, PARAMETERS);
REFUSED(ncclParamGetU16, PARAMETERS);
REFUSED(ncclParamGetU32, PARAMETERS);
REFUSED(ncclParamGetU64, PARAMETERS);

/* It must still end the group, and run none of it. */
DEFINE(ncclResult_t, ncclGroupSimulateEnd,
       return RESULT(group_end(FAIL(CLIQ_ERR_UNSUPPORTED, "not supported: cliq does not estimate times"))));

/* These have no status to return. */
DEFINE(void, ncclParamDumpAll, refuse(__func__, PARAMETERS));
DEFINE(int, ncclLLA2ACalcSlots, return (refuse(__func__, DEVICE_API), 0));
DEFINE(ncclTeam_t, ncclTeamCft, return (refuse(__func__, DEVICE_API), (ncclTeam_t){0}));
DEFINE(ncclTeam_t, ncclTeamCftMultimem, return (refuse(__func__, DEVICE_API), (ncclTeam_t){0}));

/* NCCL_DEBUG is read at each use, so there is nothing to reset. */
DEFINE(void, ncclResetDebugInit, return);
extern __typeof__(ncclResetDebugInit) ncclResetDebugInitInternal __attribute__((alias("ncclResetDebugInit")));

static cliq_status set_encryption(const ncclEncryptionConfig_t *given) {
    ncclEncryptionConfig_t config = {.mode = NCCL_ENCRYPTION_MODE_NONE};
    TRY(read_versioned("config", given, &config, sizeof config));
    return config.mode == NCCL_ENCRYPTION_MODE_NONE
               ? CLIQ_OK
               : FAIL(CLIQ_ERR_UNSUPPORTED, "not supported: cliq does not encrypt");
}

ncclResult_t ncclSetEncryption(const ncclEncryptionConfig_t *config) {
    return RESULT(set_encryption(config));
}
PROFILED(ncclSetEncryption);
