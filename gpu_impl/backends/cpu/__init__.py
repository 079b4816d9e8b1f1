"""C kernels for x86 CPUs, compiled on first use where there is a compiler."""
