"""C kernels for x86 and Arm CPUs, compiled on first use where there is a compiler."""
