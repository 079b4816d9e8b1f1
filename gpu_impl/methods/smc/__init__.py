"""SMC-SD (Emara et al., arXiv 2604.15672): weighted particles in place of rejection."""
