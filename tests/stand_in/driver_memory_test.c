/* The stand-in's devices and memory behave as real ones do. */
#include <pthread.h>
#include <signal.h>
#include <unistd.h>

#include "stand_in/direct.h"

static uint64_t attribute(CUdeviceptr address, CUpointer_attribute asked) {
    uint64_t value = 0;
    CU(cuPointerGetAttributes(1, &asked, (void *[]){&value}, address));
    return value;
}

static size_t used_bytes(void) {
    size_t available;
    size_t total;
    CU(cuMemGetInfo(&available, &total));
    return total - available;
}

TEST(an_address_is_reused_but_its_buffer_id_is_not) {
    CUDA(cudaSetDevice(0));
    const CUdeviceptr first = plain_memory(1000);
    const uint64_t id = attribute(first, CU_POINTER_ATTRIBUTE_BUFFER_ID);
    CHECK(attribute(first + 999, CU_POINTER_ATTRIBUTE_RANGE_START_ADDR) == first);
    CHECK(attribute(first, CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE));
    write_word(first, 0);
    CU(cuMemFree(first));
    CHECK(attribute(first, CU_POINTER_ATTRIBUTE_MEMORY_TYPE) == 0);
    CHECK(plain_memory(1000) == first && attribute(first, CU_POINTER_ATTRIBUTE_BUFFER_ID) != id);
    CHECK(read_word(first) != 0);
}

TEST(each_kind_of_memory_has_its_attributes) {
    CUdeviceptr pooled;
    CUdeviceptr managed;
    CUDA(cudaSetDevice(0));
    CU(cuMemAllocAsync(&pooled, 64, NULL));
    CU(cuMemAllocManaged(&managed, 64, CU_MEM_ATTACH_GLOBAL));
    CHECK(attribute(pooled, CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE));
    CHECK(!attribute(pooled, CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE));
    GIVES(cuIpcGetMemHandle(&(CUipcMemHandle){{0}}, pooled), CUDA_ERROR_INVALID_VALUE);
    CHECK(attribute(managed, CU_POINTER_ATTRIBUTE_IS_MANAGED));
    CHECK(attribute((CUdeviceptr)pinned_words(1), CU_POINTER_ATTRIBUTE_MEMORY_TYPE) == CU_MEMORYTYPE_HOST);

    const handle own = create_memory(0, GRANULE, BY_FD);
    const handle imported = import_fd(export_fd(own));
    const CUdeviceptr first = reserve(3 * GRANULE);
    const CUdeviceptr second = first + GRANULE;
    CUdeviceptr base;
    size_t bytes;
    CU(cuMemMap(first, GRANULE, 0, own, 0));
    CU(cuMemMap(second, GRANULE, 0, imported, 0));
    CU(cuMemGetAddressRange(&base, &bytes, second + 5));
    CHECK(base == second && bytes == GRANULE);
    CHECK(attribute(second, CU_POINTER_ATTRIBUTE_RANGE_START_ADDR) == first);
    CHECK(attribute(second, CU_POINTER_ATTRIBUTE_RANGE_SIZE) == 3 * GRANULE);
    CHECK(attribute(first, CU_POINTER_ATTRIBUTE_BUFFER_ID) !=
          attribute(second, CU_POINTER_ATTRIBUTE_BUFFER_ID));
    CHECK(attribute(first, CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES) == BY_FD);
    CHECK(attribute(second, CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES) == 0);
    GIVES(cuMemExportToShareableHandle(&(int){0}, imported, BY_FD, 0), CUDA_ERROR_INVALID_VALUE);
}

TEST(memory_lives_until_its_last_handle_mapping_and_descriptor_are_gone) {
    CUDA(cudaSetDevice(0));
    const struct stand_in_counts before = stand_in_count();
    handle memory = create_memory(0, GRANULE, BY_FD);
    CUdeviceptr address = map_for(0, memory, GRANULE);
    const int fd = export_fd(memory);
    CHECK(strcmp(stand_in_leaks(&before), "+1 handles, +1 reservations, +1 mappings") == 0);
    write_word(address, 7);
    CU(cuMemRelease(memory));
    CU(cuMemUnmap(address, GRANULE));
    CU(cuMemAddressFree(address, GRANULE));
    CHECK(!stand_in_leaks(&before) && used_bytes() == GRANULE);

    address = map_for(0, memory = import_fd(fd), GRANULE);
    close(fd);
    CU(cuMemRelease(memory));
    CHECK(read_word(address) == 7 && used_bytes() == GRANULE);
    CU(cuMemUnmap(address, GRANULE));
    CHECK(used_bytes() == 0);
}

static CUresult open_ipc(const struct rank *self, CUdeviceptr *address) {
    return cuIpcOpenMemHandle(address, *(CUipcMemHandle *)self->data, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS);
}

static void meet(const struct rank *self) {
    OK(cliq_barrier(self->comm, CLIQ_NOW));
}

static void lend(const struct rank *self) {
    const CUdeviceptr own = plain_memory(MIB);
    write_word(own, 7);
    CU(cuIpcGetMemHandle(self->data, own));
    GIVES(open_ipc(self, &(CUdeviceptr){0}), CUDA_ERROR_INVALID_CONTEXT);
    meet(self);
    meet(self);
    CU(cuMemFree(own));
    CHECK(used_bytes() == MIB);
    meet(self);
}

static void borrow(const struct rank *self) {
    CUdeviceptr first;
    CUdeviceptr second;
    meet(self);
    CU(open_ipc(self, &first));
    CU(open_ipc(self, &second));
    CU(cuIpcCloseMemHandle(second));
    meet(self);
    meet(self);
    CHECK(first == second && read_word(first) == 7);
    CU(cuIpcCloseMemHandle(first));
    CHECK(used_bytes() == 0);
    GIVES(open_ipc(self, &first), CUDA_ERROR_INVALID_VALUE);
}

static void lend_or_borrow(struct rank *self) {
    CUDA(cudaSetDevice(0));
    (self->rank ? borrow : lend)(self);
}

TEST(an_ipc_handle_opens_only_elsewhere_and_keeps_its_memory) {
    RUN(2, lend_or_borrow, .data = allocate_shared(sizeof(CUipcMemHandle)));
}

static void die_rich(struct rank *self) {
    CUDA(cudaSetDevice(0));
    if (self->rank == 1)
        plain_memory(48 * MIB);
    meet(self);
    GIVES(cuMemAlloc(&(CUdeviceptr){0}, 32 * MIB), CUDA_ERROR_OUT_OF_MEMORY);
    meet(self);
    if (self->rank == 1)
        raise(SIGKILL);
    for (const double start = seconds_now(); used_bytes() != 0; sleep_for(0.001))
        CHECK(seconds_now() - start < 10);
}

TEST(processes_share_a_devices_memory_and_the_dead_give_theirs_back) {
    setenv("STAND_IN_MEMORY", "64", 1);
    RUN(2, die_rich, .victims = 2);
}

static int device_attribute(CUdevice_attribute asked) {
    int value;
    CU(cuDeviceGetAttribute(&value, asked, 0));
    return value;
}

static int device_count(void) {
    int count;
    CU(cuDeviceGetCount(&count));
    return count;
}

TEST(renumbered_devices_keep_their_uuids) {
    CUuuid *uuids = allocate_shared(4 * sizeof *uuids);
    setenv("STAND_IN_DEVICES", "4", 1);
    IN_PROCESS(CHECK(device_count() == 4); CU(cuDeviceGetUuid_v2(&uuids[0], 0));
               CU(cuDeviceGetUuid_v2(&uuids[1], 3)));
    setenv("CUDA_VISIBLE_DEVICES", "3,0,9,1", 1);
    IN_PROCESS(CHECK(device_count() == 2); CU(cuDeviceGetUuid_v2(&uuids[2], 1));
               CU(cuDeviceGetUuid_v2(&uuids[3], 0)));
    CHECK(memcmp(uuids, uuids + 2, 2 * sizeof *uuids) == 0 && memcmp(uuids, uuids + 1, sizeof *uuids) != 0);
}

static void reach_peer(bool can) {
    CUcontext peer;
    int claims;
    CU(cuDevicePrimaryCtxRetain(&peer, 1));
    CU(cuDeviceCanAccessPeer(&claims, 0, 1));
    CHECK(claims == can);
    GIVES(cuCtxEnablePeerAccess(peer, 0), can ? CUDA_SUCCESS : CUDA_ERROR_PEER_ACCESS_UNSUPPORTED);
    const CUdeviceptr address = map_for(1, create_memory(1, GRANULE, 0), GRANULE);
    GIVES(allow(address, GRANULE, 0), can ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE);
}

static CUresult try_creating(int handle_types) {
    const CUmemAllocationProp properties = memory_on(0, handle_types);
    return cuMemCreate(&(handle){0}, GRANULE, &properties, 0);
}

TEST(abilities_can_be_taken_away) {
    setenv("STAND_IN_DEVICES", "2", 1);
    IN_PROCESS(reach_peer(true); CHECK(!device_attribute(CU_DEVICE_ATTRIBUTE_MULTICAST_SUPPORTED)));
    setenv("STAND_IN_PEER_ACCESS", "0", 1);
    IN_PROCESS(reach_peer(false));
    setenv("STAND_IN_MIG", "1", 1);
    IN_PROCESS(CHECK(device_count() == 1));
    setenv("STAND_IN_VMM", "0", 1);
    IN_PROCESS(CHECK(!device_attribute(CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED));
               GIVES(try_creating(BY_FD), CUDA_ERROR_NOT_SUPPORTED));
}

static CUresult pass_over_fabric(void) {
    CUmemFabricHandle exported;
    CU(cuMemExportToShareableHandle(&exported, create_memory(0, GRANULE, CU_MEM_HANDLE_TYPE_FABRIC),
                                    CU_MEM_HANDLE_TYPE_FABRIC, 0));
    return cuMemImportFromShareableHandle(&(handle){0}, &exported, CU_MEM_HANDLE_TYPE_FABRIC);
}

TEST(the_fabric_can_fail_at_each_step) {
    const CUdevice_attribute advertised = CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_FABRIC_SUPPORTED;
    setenv("STAND_IN_FABRIC", "absent", 1);
    IN_PROCESS(CHECK(!device_attribute(advertised)));
    setenv("STAND_IN_FABRIC", "refused", 1);
    IN_PROCESS(CHECK(device_attribute(advertised));
               GIVES(try_creating(CU_MEM_HANDLE_TYPE_FABRIC), CUDA_ERROR_NOT_PERMITTED));
    setenv("STAND_IN_FABRIC", "unimportable", 1);
    IN_PROCESS(GIVES(pass_over_fabric(), CUDA_ERROR_NOT_PERMITTED); CHECK(stand_in_fabric_imports() == 0));
    setenv("STAND_IN_FABRIC", "working", 1);
    IN_PROCESS(CU(pass_over_fabric()); CHECK(stand_in_fabric_imports() == 1));
}

static void *create_elsewhere(void *unused) {
    CU(try_creating(0));
    return unused;
}

TEST(the_chosen_call_fails_and_has_no_effect) {
    pthread_t thread;
    CUDA(cudaSetDevice(0));
    stand_in_fail(
        (struct stand_in_failure){"cuMemCreate", 2, CUDA_ERROR_OUT_OF_MEMORY, .only_this_thread = true});
    const CUdeviceptr address = plain_memory(8);
    CU(try_creating(0));
    CHECK(pthread_create(&thread, NULL, create_elsewhere, NULL) == 0 && pthread_join(thread, NULL) == 0);
    const struct stand_in_counts before = stand_in_count();
    GIVES(try_creating(0), CUDA_ERROR_OUT_OF_MEMORY);
    CHECK(!stand_in_leaks(&before));
    CU(try_creating(0));
    CHECK(stand_in_calls("cuMemCreate") == 4);

    stand_in_fail((struct stand_in_failure){.nth = 1});
    CUDA(cudaDeviceSynchronize());
    CU(cuMemFree(address));
    GIVES(cuMemAlloc(&(CUdeviceptr){0}, 8), CUDA_ERROR_UNKNOWN);
    const char *failed = stand_in_stop_failing();
    CHECK(failed && strcmp(failed, "cuMemAlloc") == 0 && !stand_in_stop_failing());
}
