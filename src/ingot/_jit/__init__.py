"""Compiling inside a running program: the back end of `torch.compile`, and `ingot.jit`.

Both hand a function to AOTAutograd (`autograd`). Each ATen graph that comes back is cut into what
Ingot and PyTorch run (`partition`), and each of Ingot's parts becomes one native call (`segment`).
"""
