/* Embeds the kernels for AMD GPUs. The build defines CQ_KERNEL_IMAGE as the path of the bundle, whose code
 * objects lie on page boundaries. */
__asm__(".section .rodata\n"
        ".balign 4096\n"
        ".globl cq_hip_kernels\n"
        ".hidden cq_hip_kernels\n"
        "cq_hip_kernels:\n"
        ".incbin \"" CQ_KERNEL_IMAGE "\"\n"
        ".previous\n");
