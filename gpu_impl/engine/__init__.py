"""The scheduler, and the one interface through which everything above it decodes."""
