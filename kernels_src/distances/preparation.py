"""The kernels that prepare points, as other hosts launch them. The ops don't import this."""

from fourfold.lang import f32

from . import points

sum_of_squares_f32 = points.SQUARES.kernel(f32)
inverse_rms_f32 = points.INVERSE_RMS.kernel(f32)
scaled_f32 = points.scaled.kernel(f32, f32)
standardised_f32 = points.standardised.kernel(f32, f32, f32, f32)
indicator_f32 = points.indicator.kernel(f32)
