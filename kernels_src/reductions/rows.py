"""The reductions and scans of the library, along rows, as other hosts launch them.

The ops choose their kernels for each call, and don't import this.
"""

from fourfold.lang import f32, i32

from . import covariance, extremes, moments, totals

sum_f32 = totals.SUMS[0].kernel(f32, f32)
sum_parts_f32, sum_from_parts_f32 = totals.SUMS[0].stages(f32, f32)
mean_f32 = totals.MEANS[0].kernel(f32, f32)
prod_f32 = totals.PRODUCTS[0].kernel(f32, f32)
prod_complex_f32 = totals.PRODUCTS[1].kernel(f32, f32)

max_f32 = extremes.MAX.kernel(f32)
min_f32 = extremes.MIN.kernel(f32)
any_i32 = extremes.ANY.kernel(i32)
all_i32 = extremes.ALL.kernel(i32)
argmax_f32 = extremes.ARGMAX.kernel(f32)
argmax_parts_f32, argmax_from_parts_f32 = extremes.ARGMAX.stages(f32)
argmin_f32 = extremes.ARGMIN.kernel(f32)

cumsum_parts_f32, cumsum_from_parts_f32 = totals.RUNNING_SUMS[0].stages(f32, f32)
cumprod_f32 = totals.RUNNING_PRODUCTS[0].kernel(f32, f32)
exclusive_scan_parts_i32, exclusive_scan_from_parts_i32 = totals.EARLIER_SUMS[0].stages(i32, i32)

var_f32 = moments.VARIANCES[0].kernel(f32, f32, 0.0, per_row="origin")
std_f32 = moments.DEVIATIONS[0].kernel(f32, f32, 0.0, per_row="origin")
mean_and_scale_f32 = moments.MEAN_AND_SCALE.kernel(f32, f32, per_row="origin")
_STANDARD = ("origin", "mean", "scale")
skew_f32 = moments.STANDARD_MOMENT.kernel(f32, f32, f32, f32, 1.0, 0.0, 3, per_row=_STANDARD)
kurtosis_f32 = moments.STANDARD_MOMENT.kernel(f32, f32, f32, f32, 1.0, -3.0, 4, per_row=_STANDARD)

centred_f32 = covariance.centred.kernel(f32, f32, f32)
covariance_f32 = covariance.covariance.kernel(f32, 1.0)
correlation_f32 = covariance.correlation.kernel(f32, f32, f32)
