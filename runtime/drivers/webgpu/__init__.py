"""WebGPU, through wgpu."""

from .adapters import discover as discover
