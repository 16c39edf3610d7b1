// Embeds the fat binary of Kernels.cu, in the section where cuobjdump looks for one.

asm(".pushsection .nv_fatbin, \"a\"\n"
    ".balign 16\n"
    ".globl fsdpc_kernel_image\n"
    ".hidden fsdpc_kernel_image\n"
    "fsdpc_kernel_image:\n"
    ".incbin \"" FSDPC_KERNEL_IMAGE "\"\n"
    ".popsection");
