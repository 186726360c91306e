"""Kernels, elementwise functions and ops as PyTorch custom ops. Nothing else imports this package."""

try:
    import torch as _torch  # noqa: F401
except ImportError as error:
    raise ImportError("ff.torch_op needs PyTorch; install it, or fourfold's `torch` extra") from error

from .registration import torch_op as torch_op
