"""Discrete Fourier transforms, as in `numpy.fft`."""

from ..kernels_src.fft.frequencies import fftfreq, fftshift, ifftshift, rfftfreq
from ..kernels_src.fft.transforms import fft, fft2, ifft, ifft2, irfft, irfft2, rfft, rfft2

__all__ = [
    "fft",
    "fft2",
    "fftfreq",
    "fftshift",
    "ifft",
    "ifft2",
    "ifftshift",
    "irfft",
    "irfft2",
    "rfft",
    "rfft2",
    "rfftfreq",
]
