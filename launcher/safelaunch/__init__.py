"""A drop-in replacement for torchrun whose jobs always end cleanly."""

__version__ = "0.1.0"
