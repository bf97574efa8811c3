"""Flash attention as Pallas kernels for GPUs and TPUs. `layers/attend.py` calls them."""
