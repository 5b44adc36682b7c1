/* The build for AMD GPUs, against the real HIP runtime. None of this needs such a GPU. */
#include <stdlib.h>

#include "device/driver.h"
#include "support/harness.h"

extern const unsigned char cq_hip_kernels[];

TEST(the_runtime_has_every_function) {
    const struct cq_driver *driver;
    CHECK(!cq_hip_is_loaded());
    OK(cq_hip_load(&driver));
    CHECK(cq_hip_is_loaded());

    struct cq_pointer_facts facts = {CQ_DEVICE_MEMORY};
    driver->describe_pointer(&facts, &facts);
    CHECK(facts.kind == CQ_UNKNOWN_MEMORY);
}

TEST(a_gpu_that_is_not_there_is_named) {
    cliq_comm *comm;
    REFUSED(cliq_init(&(cliq_options){sizeof(cliq_options), .gpu = CLIQ_GPU(99)}, &comm), "GPU 99",
            "HIP sees");

    int32_t value = 3; /* the runtime is now loaded, which must not get in the way of host memory */
    OK(cliq_init(NULL, &comm));
    OK(cliq_allreduce(comm, &value, &value, 1, CLIQ_I32, CLIQ_SUM, CLIQ_NOW));
    CHECK(value == 3);
    OK(cliq_comm_free(comm));
}

static uint64_t take_number(const unsigned char **at) {
    uint64_t number;
    memcpy(&number, *at, sizeof number);
    *at += sizeof number;
    return number;
}

/* A bundle lists, for each code object: its offset, its size, and the length and text of its target. */
TEST(each_architecture_has_a_code_object) {
    static const char magic[] = "__CLANG_OFFLOAD_BUNDLE__";
    const unsigned char *at = cq_hip_kernels + strlen(magic);
    int found = 0;
    CHECK(memcmp(cq_hip_kernels, magic, strlen(magic)) == 0);
    for (uint64_t left = take_number(&at); left > 0; left--) {
        const unsigned char *code = cq_hip_kernels + take_number(&at);
        const size_t bytes = take_number(&at);
        const size_t length = take_number(&at);
        if (memmem(at, length, "gfx", 3)) {
            CHECK(memcmp(code, "\177ELF", 4) == 0 && memmem(code, bytes, "cliq_stream_ops.kd", 18));
            found++;
        }
        at += length;
    }
    const char *wanted = getenv("HIP_ARCHITECTURES");
    CHECK(wanted ? found == strtol(wanted, NULL, 10) : found > 0);
}
