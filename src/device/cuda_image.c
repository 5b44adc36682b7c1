/* Embeds the compiled kernels. The build defines CQ_KERNEL_IMAGE as the path of the fat binary. */
__asm__(".section .rodata\n"
        ".balign 64\n"
        ".globl cq_cuda_kernels\n"
        ".hidden cq_cuda_kernels\n"
        "cq_cuda_kernels:\n"
        ".incbin \"" CQ_KERNEL_IMAGE "\"\n"
        ".previous\n");
