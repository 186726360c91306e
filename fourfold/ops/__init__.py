"""The op library. Each family is imported when one of its ops is first used."""

import importlib
from typing import TYPE_CHECKING

_FAMILIES = {
    "activations.arithmetic": (
        *("add_backward", "subtract_backward", "multiply_backward", "sum_backward"),
        *("detach",),
    ),
    "activations.dropout": ("dropout",),
    "activations.gated": (
        *("swiglu", "silu_mul", "gelu_mul", "relu_mul", "sigmoid_mul", "swiglu_backward"),
        *("silu_mul_backward", "gelu_mul_backward", "relu_mul_backward", "sigmoid_mul_backward"),
    ),
    "activations.plain": (
        *("relu", "leaky_relu", "elu", "sigmoid", "silu", "softplus", "mish", "gelu"),
        *("relu_backward", "leaky_relu_backward", "elu_backward", "sigmoid_backward", "silu_backward"),
        *("softplus_backward", "mish_backward", "gelu_backward", "tanh_backward", "exp_backward"),
    ),
    "attention.backward": ("flash_attention_causal_backward", "scaled_dot_product_attention_backward"),
    "attention.forward": (
        "scaled_dot_product_attention",
        "scaled_dot_product_attention_causal",
        "flash_attention",
        "flash_attention_causal",
    ),
    "codebooks.assignment": ("vq_assign", "vq_lookup"),
    "codebooks.averages": ("vq_ema_update",),
    "convolution.backward": (
        *("conv_1d_backward", "conv_2d_backward", "conv2d_nhwc_backward"),
        *("conv_transpose_1d_backward", "conv_transpose_2d_backward"),
    ),
    "convolution.forward": (
        *("conv1d", "conv_1d", "conv2d", "conv_2d", "conv2d_nhwc", "conv3d", "deformable_conv2d_nhwc"),
        *("conv_transpose_1d", "conv_transpose_2d", "conv_transpose2d_nhwc"),
        *("depthwise_conv2d", "depthwise_conv2d_nhwc", "separable_conv2d_nhwc"),
    ),
    "distances.condensed": ("squareform",),
    "distances.pairs": ("cdist", "pdist"),
    "elementwise.arithmetic": (
        *("add", "subtract", "multiply", "divide", "power", "maximum", "minimum", "arctan2"),
        *("fma", "add_mul", "affine"),
    ),
    "elementwise.casts": ("astype", "conj", "real", "imag", "angle", "complex"),
    "elementwise.logic": (
        *("equal", "not_equal", "less", "less_equal", "greater", "greater_equal", "where", "clip"),
        *("logical_and", "logical_or", "logical_xor", "logical_not"),
    ),
    "elementwise.unary": (
        *("negative", "abs", "sign", "sqrt", "rsqrt", "square", "cbrt", "reciprocal", "exp", "exp2", "expm1"),
        *("log", "log2", "log10", "log1p", "sin", "cos", "tan", "arcsin", "arccos", "arctan", "sinh", "cosh"),
        *("tanh", "arcsinh", "arccosh", "arctanh", "floor", "ceil", "trunc", "round", "isnan", "isinf"),
    ),
    "elementwise.inplace": ("add_inplace", "scaled_add_inplace", "mul_inplace", "silu_mul_inplace"),
    "experts.mixing": ("moe_combine", "moe_combine_backward", "moe_gather", "moe_gather_backward"),
    "experts.routing": ("moe_expert_plan", "moe_route_weights", "moe_route_weights_backward"),
    "indexing.accumulating": ("scatter_reduce",),
    "indexing.counting": ("bincount", "histogram"),
    "indexing.gathering": ("gather", "index_select", "take", "gather_nd", "gather_2d"),
    "indexing.replacing": ("masked_fill", "slice_assign"),
    "indexing.scattering": ("scatter", "index_copy", "put"),
    "matmul.backward": ("linear_backward", "matmul_backward", "matmul_bias_activation_backward"),
    "mamba.backward": ("mamba3_siso_backward", "mamba3_mimo_backward"),
    "mamba.preprocess": ("mamba3_preprocess", "mamba3_preprocess_backward"),
    "mamba.scans": ("mamba3_siso", "mamba3_mimo", "mamba3_siso_step", "mamba3_mimo_step"),
    "matmul.grouped": (
        "grouped_gemm_m",
        "grouped_gemm_m_backward",
        "grouped_linear_m",
        "grouped_linear_m_backward",
    ),
    "matmul.products": (
        *("matmul", "matmul_bt", "matmul_bias", "matmul_bias_activation", "matmul_bias_residual"),
        *("semiring_matmul", "linear", "bmm", "bmm_nt", "bmm_tn"),
    ),
    "normalization.softmax": (
        *("softmax", "log_softmax", "logsumexp", "softmax_scaled_masked"),
        *("softmax_backward", "log_softmax_backward", "softmax_scaled_masked_backward"),
    ),
    "normalization.backward": (
        *("layer_norm_backward", "rms_norm_backward", "rms_norm_gated_backward"),
        *("fused_add_layer_norm_backward", "fused_add_rms_norm_backward"),
    ),
    "normalization.batch_gradients": ("batch_norm_2d_backward",),
    "normalization.channels": (
        *("channel_norm", "channel_norm_backward", "channel_norm_relu", "channel_norm_relu_backward"),
    ),
    "normalization.batch": (
        "batch_norm",
        "batch_norm_2d",
        "batch_norm_2d_with_stats",
        "batch_norm_2d_running_update",
    ),
    "normalization.fused": ("fused_add_rms_norm", "fused_add_layer_norm", "rms_norm_gated"),
    "normalization.groups": ("group_norm", "group_norm_nhwc"),
    "normalization.norms": ("rms_norm", "layer_norm"),
    "pooling.windows": (
        *("adaptive_avg_pool_2d", "adaptive_avg_pool_2d_backward", "avg_pool2d_nhwc"),
        *("avg_pool_2d", "avg_pool_2d_backward", "max_pool2d_nhwc"),
        *("max_pool_2d", "max_pool_2d_backward", "upsample_2d"),
        *("upsample_2d_backward",),
    ),
    "quantized.ggml": ("quantize", "dequantize"),
    "quantized.ggml_matmul": ("quantized_matmul",),
    "quantized.int4": ("pack_i4x8", "unpack_i4x8", "i4x8_batched_matmul_f32_scaled"),
    "recurrent.layers": (
        *("rnn_cell", "rnn_cell_backward", "rnn_scan", "rnn_scan_backward"),
        *("gru_cell", "gru_cell_backward", "gru_scan", "gru_scan_backward"),
    ),
    "reductions.covariance": ("cov", "corrcoef"),
    "reductions.extremes": ("max", "min", "any", "all", "argmax", "argmin"),
    "reductions.moments": ("var", "std", "skew", "kurtosis"),
    "reductions.totals": ("sum", "mean", "prod", "cumsum", "cumprod", "exclusive_scan"),
    "shapes.creation": ("full", "arange", "linspace", "eye"),
    "shapes.joining": ("concatenate", "stack", "split", "chunk"),
    "shapes.rearranging": ("ascontiguousarray", "transpose", "tile", "roll", "pad"),
    "shapes.repeating": ("repeat",),
    "sorting.sort": ("sort", "argsort"),
    "sorting.topk": ("topk",),
    "sorting.compaction": ("argwhere", "masked_select", "unique"),
    "sorting.search": ("searchsorted",),
    "sorting.statistics": ("median", "mode", "percentile", "quantile"),
    "tokens.embedding": ("embedding", "embedding_backward"),
    "tokens.heads": ("split_heads", "merge_heads"),
    "tokens.rope": ("rope", "rope_backward"),
}
_MODULE_OF = {name: module for module, names in _FAMILIES.items() for name in names}
# Families whose ops keep a prefix, as in `ops.fft.rfft`. Each is a module beside this one.
_NAMESPACES: tuple[str, ...] = ("fft", "linalg", "random", "sparse", "special")

if TYPE_CHECKING:
    from ..kernels_src.activations.arithmetic import *  # noqa: F403
    from ..kernels_src.activations.dropout import *  # noqa: F403
    from ..kernels_src.activations.gated import *  # noqa: F403
    from ..kernels_src.activations.plain import *  # noqa: F403
    from ..kernels_src.attention.backward import *  # noqa: F403
    from ..kernels_src.attention.forward import *  # noqa: F403
    from ..kernels_src.codebooks.assignment import *  # noqa: F403
    from ..kernels_src.codebooks.averages import *  # noqa: F403
    from ..kernels_src.convolution.backward import *  # noqa: F403
    from ..kernels_src.convolution.forward import *  # noqa: F403
    from ..kernels_src.distances.condensed import *  # noqa: F403
    from ..kernels_src.distances.pairs import *  # noqa: F403
    from ..kernels_src.elementwise.arithmetic import *  # noqa: F403
    from ..kernels_src.elementwise.casts import *  # noqa: F403
    from ..kernels_src.elementwise.inplace import *  # noqa: F403
    from ..kernels_src.elementwise.logic import *  # noqa: F403
    from ..kernels_src.elementwise.unary import *  # noqa: F403
    from ..kernels_src.experts.mixing import *  # noqa: F403
    from ..kernels_src.experts.routing import *  # noqa: F403
    from ..kernels_src.indexing.accumulating import *  # noqa: F403
    from ..kernels_src.indexing.counting import *  # noqa: F403
    from ..kernels_src.indexing.gathering import *  # noqa: F403
    from ..kernels_src.indexing.replacing import *  # noqa: F403
    from ..kernels_src.indexing.scattering import *  # noqa: F403
    from ..kernels_src.mamba.backward import *  # noqa: F403
    from ..kernels_src.mamba.preprocess import *  # noqa: F403
    from ..kernels_src.mamba.scans import *  # noqa: F403
    from ..kernels_src.matmul.backward import *  # noqa: F403
    from ..kernels_src.matmul.grouped import *  # noqa: F403
    from ..kernels_src.matmul.products import *  # noqa: F403
    from ..kernels_src.normalization.backward import *  # noqa: F403
    from ..kernels_src.normalization.batch import *  # noqa: F403
    from ..kernels_src.normalization.batch_gradients import *  # noqa: F403
    from ..kernels_src.normalization.channels import *  # noqa: F403
    from ..kernels_src.normalization.fused import *  # noqa: F403
    from ..kernels_src.normalization.groups import *  # noqa: F403
    from ..kernels_src.normalization.norms import *  # noqa: F403
    from ..kernels_src.normalization.softmax import *  # noqa: F403
    from ..kernels_src.pooling.windows import *  # noqa: F403
    from ..kernels_src.quantized.ggml import *  # noqa: F403
    from ..kernels_src.quantized.ggml_matmul import *  # noqa: F403
    from ..kernels_src.quantized.int4 import *  # noqa: F403
    from ..kernels_src.recurrent.layers import *  # noqa: F403
    from ..kernels_src.reductions.covariance import *  # noqa: F403
    from ..kernels_src.reductions.extremes import *  # noqa: F403
    from ..kernels_src.reductions.moments import *  # noqa: F403
    from ..kernels_src.reductions.totals import *  # noqa: F403
    from ..kernels_src.shapes.creation import *  # noqa: F403
    from ..kernels_src.shapes.joining import *  # noqa: F403
    from ..kernels_src.shapes.rearranging import *  # noqa: F403
    from ..kernels_src.shapes.repeating import *  # noqa: F403
    from ..kernels_src.sorting.compaction import *  # noqa: F403
    from ..kernels_src.sorting.search import *  # noqa: F403
    from ..kernels_src.sorting.sort import *  # noqa: F403
    from ..kernels_src.sorting.statistics import *  # noqa: F403
    from ..kernels_src.sorting.topk import *  # noqa: F403
    from ..kernels_src.tokens.embedding import *  # noqa: F403
    from ..kernels_src.tokens.heads import *  # noqa: F403
    from ..kernels_src.tokens.rope import *  # noqa: F403
    from . import fft as fft
    from . import linalg as linalg
    from . import random as random
    from . import sparse as sparse
    from . import special as special
else:
    __all__ = sorted([*_MODULE_OF, *_NAMESPACES])

    def __getattr__(name: str) -> object:
        if name in _NAMESPACES:
            return importlib.import_module(f".{name}", __name__)
        if name not in _MODULE_OF:
            raise AttributeError(f"module 'fourfold.ops' has no attribute '{name}'")
        globals()[name] = op = getattr(
            importlib.import_module(f"..kernels_src.{_MODULE_OF[name]}", __package__), name
        )
        return op

    def __dir__() -> list[str]:
        return __all__
