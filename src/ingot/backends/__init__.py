"""From a Plan to code: C for a CPU, CUDA or HIP for a GPU, or bytecode for a runtime."""
