"""Other packages' models, unmodified and with random weights, compared with eager: `make zoo`.

A model stays here when it fails. Left out are only those whose answers cannot be compared, since
they draw random numbers in eval mode, and those that need a further package to run at all.
"""

PACKAGES = "transformers", "timm", "torchvision", "torchaudio", "diffusers", "torch-geometric"
