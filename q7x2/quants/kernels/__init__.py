"""Products that read each packed weight once, as Pallas kernels for GPUs and TPUs."""
