#include "memory/buffer.h"

#include <errno.h>

static cliq_status check_end(const struct cq_gpu *gpu, const char *name, const char *address,
                             struct cq_device_buffer *buffer) {
    struct cq_pointer_facts *facts = &buffer->facts;
    if (facts->sharing == CQ_BY_IPC_HANDLE) {
        const size_t room = facts->bytes - (size_t)(address - facts->base);
        if (buffer->bytes > room)
            return CQ_FAIL(CLIQ_ERR_ARGUMENT, "%s needs %zu bytes, but its allocation ends after %zu", name,
                           buffer->bytes, room);
        return CLIQ_OK;
    }
    /* Other kinds of memory may be made of several pieces. */
    struct cq_pointer_facts last;
    gpu->driver->describe_pointer(address + buffer->bytes - 1, &last);
    if (last.kind != facts->kind)
        return CQ_FAIL(CLIQ_ERR_ARGUMENT, "%s needs %zu bytes, but its allocation ends before that", name,
                       buffer->bytes);
    if (last.buffer_id != facts->buffer_id)
        facts->sharing = CQ_NOT_SHAREABLE;
    return CLIQ_OK;
}

cliq_status cq_buffer_inspect(const struct cq_gpu *gpu, struct cq_directory *windows, const char *name,
                              const void *address, size_t bytes, struct cq_device_buffer *buffer) {
    *buffer = (struct cq_device_buffer){bytes ? (char *)address : NULL, bytes};
    if (bytes == 0)
        return CLIQ_OK;
    gpu->driver->describe_pointer(address, &buffer->facts);
    if (buffer->facts.kind == CQ_PINNED_MEMORY && buffer->facts.device_address)
        buffer->address = buffer->facts.device_address;
    if (buffer->facts.kind != CQ_DEVICE_MEMORY)
        return CLIQ_OK;

    const struct cq_window *found[2];
    cq_directory_find(windows, (const void *[]){address, address}, found);
    buffer->window = found[0];
    if (buffer->window && bytes > cq_room_in_part(buffer->window, address))
        return CQ_FAIL(CLIQ_ERR_ARGUMENT, "%s needs %zu bytes, but its part of the window ends after %zu",
                       name, bytes, cq_room_in_part(buffer->window, address));
    return check_end(gpu, name, address, buffer);
}

/* A wait of no length makes the kernel read the word, and harms nothing. */
static bool processor_can_read(char *address) {
    errno = 0;
    cq_futex_wait((_Atomic uint32_t *)(address - (uintptr_t)address % sizeof(uint32_t)), UINT32_MAX, 0);
    return errno != EFAULT;
}

static bool is_capturing(const struct cq_gpu *gpu, void *stream) {
    struct cq_visit visit;
    struct cq_stream_state state;
    if (cq_gpu_enter(gpu, &visit) != CLIQ_OK)
        return false;
    const bool is_it = gpu->driver->inspect_stream(stream, gpu->context, &state) == CLIQ_OK && state.graph;
    cq_gpu_leave(&visit);
    return is_it;
}

cliq_status cq_buffer_check_reach(const struct cq_gpu *gpu, const char *name,
                                  const struct cq_device_buffer *buffer, void *stream) {
    if (cq_buffer_is_foreign(buffer, gpu))
        return CQ_FAIL(CLIQ_ERR_ARGUMENT, "%s (%p) is memory of GPU %d, but the communicator has GPU %d",
                       name, (void *)buffer->address, buffer->facts.ordinal, gpu->facts.ordinal);
    if (buffer->bytes == 0)
        return CLIQ_OK;
    struct cq_pointer_facts last = buffer->facts;
    if (last.kind == CQ_PINNED_MEMORY && last.device_address == buffer->address)
        gpu->driver->describe_pointer(buffer->address + buffer->bytes - 1, &last);
    /* What a graph allocates is unknown to the driver until the graph runs. */
    if (last.kind != CQ_UNKNOWN_MEMORY || (!processor_can_read(buffer->address) && is_capturing(gpu, stream)))
        return CLIQ_OK;
    return CQ_FAIL(
        CLIQ_ERR_ARGUMENT,
        "%s (%p) is pageable, freed or too short; a stream reaches device, managed and pinned memory", name,
        (void *)buffer->address);
}
