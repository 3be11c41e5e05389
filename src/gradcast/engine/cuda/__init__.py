"""The engine on an NVIDIA GPU, in Triton. With TRITON_INTERPRET=1 the same kernels run on the CPU, slowly."""
