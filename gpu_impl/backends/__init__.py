"""What runs tensor code: C kernels on a CPU, and graphs on a GPU."""
