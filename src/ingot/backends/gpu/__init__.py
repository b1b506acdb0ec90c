"""The GPU back end: from a Kernel to CUDA or HIP source. `schedule` lists the passes."""
