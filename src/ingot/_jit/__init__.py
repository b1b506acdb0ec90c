"""The JIT: the back end of `torch.compile` (`backend`), and `ingot.jit` (`executor`).

Both hand a function to AOTAutograd (`autograd`). Each ATen graph that comes back is partitioned
between Ingot and PyTorch (`partition`), and each of Ingot's parts is one native call (`segment`).
"""
