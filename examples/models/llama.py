"""Greedy decoding for Llama-style models, such as SmolLM2.

The prompt goes through the library's ops all at once. Each later token is one replay of a graph, whose
token and position stay on the device. A small model's step is bound by its number of launches, so the
graph runs the fused kernels below: five for a layer.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

import fourfold as ff
from fourfold import Array, Const, DeviceArray, f32, i32, ops

T = TypeVar("T")
W = TypeVar("W")
# Each format's type for activations, the cache and the embedding. Q4_0 packs only the layers' matrices.
FORMATS = {"f32": ff.f32, "bf16": ff.bf16, "q4_0": ff.bf16}
# The consecutive weights that a thread loads at once.
RUN = 8
# The most threads in a block, on a GPU and elsewhere.
GPU_THREADS, CPU_THREADS = 256, 8
MASKED = -1e30
# The settings that a config.json must have, and those that it may not change.
NEEDED = (
    *("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "max_position_embeddings"),
    *("num_attention_heads", "num_key_value_heads", "rms_norm_eps", "rope_theta"),
)
USUAL = {"hidden_act": "silu", "attention_bias": False, "mlp_bias": False}
USUAL |= {"rope_scaling": None, "rope_type": "default"}


@ff.func
def weight_at(weights: Any, row: i32, run: i32, K: Const[int]) -> f32:
    """Element K of a run. A Q4_0 block is nine u16: a scale, then bytes that hold codes i and i + 16."""
    if weights.dtype is ff.u16:
        block = run // 4 * 9
        code = weights[row, block + 1 + run % 2 * 4 + K // 2] >> run % 4 // 2 * 4 + K % 2 * 8 & 15
        return f32(ff.bitcast(weights[row, block], ff.f16) * (code - 8))
    return f32(weights[row, run * RUN + K])


@ff.func
def two_products(weights: Any, first: i32, second: i32, x: Any, gain: Any = None, eps: f32 = 0.0) -> Any:
    """Two rows times `x`, summed by the whole block. With a `gain`, times `rms_norm(x, gain, eps)`."""
    a, b, squares = 0.0, 0.0, 0.0
    for run in range(ff.thread_id(), len(x) // RUN, ff.block_size()):
        for k in ff.unroll(range(RUN)):
            value = x[run * RUN + k]
            if gain is not None:
                squares += value * value
                value *= gain[run * RUN + k]
            a += weight_at(weights, first, run, k) * value
            b += weight_at(weights, second, run, k) * value
    if gain is None:
        return ff.block_sum((a, b))
    a, b, squares = ff.block_sum((a, b, squares))
    scale = ff.rsqrt(squares / len(x) + eps)
    return a * scale, b * scale


@ff.kernel(block="THREADS")
def project_qkv(
    x: Array[T],
    gain: Array[T],
    weights: Array[W],
    turns: Array[f32],
    position: Array[i32],
    queries: Array[T],
    cache: Array[T],
    eps: f32,
    THREADS: Const[int],
) -> None:
    """A block makes two elements that RoPE turns together. Launch with blocks=(all heads, head size / 2)."""
    head, i, size, now = ff.block_id(0), ff.block_id(1), queries.shape[1], position[0]
    j, kv_head, kv_heads = i + size // 2, head - len(queries), cache.shape[1]
    cos, sin = turns[now, i], turns[now, j]
    a, b = two_products(weights, head * size + i, head * size + j, x, gain, eps)
    if ff.thread_id() == 0:
        if kv_head < 0:
            queries[head, i], queries[head, j] = a * cos - b * sin, a * sin + b * cos
        elif kv_head < kv_heads:
            cache[0, kv_head, now, i], cache[0, kv_head, now, j] = a * cos - b * sin, a * sin + b * cos
        else:
            cache[1, kv_head - kv_heads, now, i], cache[1, kv_head - kv_heads, now, j] = a, b


@ff.kernel(block="THREADS")
def attend(
    queries: Array[T],
    cache: Array[T],
    position: Array[i32],
    out: Array[T],
    SIZE: Const[int],
    THREADS: Const[int],
) -> None:
    """Attention over the cache up to `position`. Launch a block for each head.

    In each pass, a thread scores one key. Then teams of SIZE / RUN threads share out the values.
    """
    TEAM, TEAMS = SIZE // RUN, THREADS * RUN // SIZE
    head, thread, now = ff.block_id(), ff.thread_id(), position[0]
    kv_head, team, first = head * cache.shape[1] // len(queries), thread // TEAM, thread % TEAM * RUN
    shares, sums = ff.shared(f32, THREADS), ff.shared(f32, (TEAMS, SIZE))
    peak, total, mixed = MASKED, 0.0, ff.local(f32, RUN)
    for start in range(0, now + 1, THREADS):
        score = 0.0
        for k in ff.unroll(range(SIZE)):
            score += queries[head, k] * cache[0, kv_head, min(start + thread, now), k]
        score = score * (1 / math.sqrt(SIZE)) if start + thread <= now else MASKED
        new_peak = max(peak, ff.block_max(score))
        fade, peak = ff.exp(peak - new_peak), new_peak
        shares[thread] = share = ff.exp(score - peak)
        total = total * fade + share
        ff.barrier()
        for k in ff.unroll(range(RUN)):
            mixed[k] *= fade
        for turn in ff.unroll(range(TEAM)):
            key = turn * TEAMS + team
            for k in ff.unroll(range(RUN)):
                mixed[k] += shares[key] * cache[1, kv_head, min(start + key, now), first + k]
        ff.barrier()
    total = ff.block_sum(total)
    for k in ff.unroll(range(RUN)):
        sums[team, first + k] = mixed[k]
    ff.barrier()
    for element in range(thread, SIZE, THREADS):
        value = 0.0
        for each in range(TEAMS):
            value += sums[each, element]
        out[head, element] = value / total


@ff.kernel(block="THREADS")
def project_and_add(x: Array[T], weights: Array[W], out: Array[T], THREADS: Const[int]) -> None:
    """out += weights @ x. Launch a block for every two elements."""
    row = 2 * ff.block_id()
    a, b = two_products(weights, row, row + 1, x)
    if ff.thread_id() == 0:
        out[row], out[row + 1] = out[row] + a, out[row + 1] + b


@ff.kernel(block="THREADS")
def project_and_gate(
    x: Array[T], gain: Array[T], weights: Array[W], out: Array[T], eps: f32, THREADS: Const[int]
) -> None:
    """out = silu_mul(weights @ rms_norm(x)). Launch a block for each element."""
    row = ff.block_id()
    gate, up = two_products(weights, row, row + len(out), x, gain, eps)
    if ff.thread_id() == 0:
        out[row] = gate / (1.0 + ff.exp(min(-gate, 80.0))) * up


@ff.kernel(block="THREADS")
def project_logits(
    x: Array[T], gain: Array[T], weights: Array[T], out: Array[f32], eps: f32, THREADS: Const[int]
) -> None:
    """out = weights @ rms_norm(x). Launch a block for every two elements, rounded up."""
    first = 2 * ff.block_id()
    second = min(first + 1, len(out) - 1)
    a, b = two_products(weights, first, second, x, gain, eps)
    if ff.thread_id() == 0:
        out[first], out[second] = a, b


class Layer(NamedTuple):
    attention_gain: DeviceArray
    qkv: DeviceArray
    output: DeviceArray
    mlp_gain: DeviceArray
    gate_up: DeviceArray
    down: DeviceArray
    # Keys, then values: (2, key heads, context, head size).
    cache: DeviceArray


def check_config(config: Mapping[str, Any], multiple: int) -> None:
    """Refuse what would otherwise give wrong tokens."""
    for name, value in {"model_type": "llama", **USUAL}.items():
        if config.get(name) != value:
            raise ValueError(f"the model's {name} must be {value!r}, not {config.get(name)!r}")
    for name in NEEDED:
        if not isinstance(config.get(name), int | float) or config[name] <= 0:
            raise ValueError(f"the model's {name} must be a number above 0, not {config.get(name)!r}")
    for name in ("hidden_size", "intermediate_size"):
        if config[name] % multiple:
            raise ValueError(f"the model's {name} must be a multiple of {multiple}, not {config[name]}")
    if config["hidden_size"] % (RUN * config["num_attention_heads"]):
        raise ValueError(f"the size of the model's heads must be a multiple of {RUN}")
    if config["num_attention_heads"] % config["num_key_value_heads"]:
        raise ValueError("the model's num_attention_heads must be a multiple of its num_key_value_heads")


class Llama:
    """A model on the current device, with room for `context` tokens. Names are those of `transformers`."""

    def __init__(
        self, config: Mapping[str, Any], weights: Mapping[str, NDArray[Any]], format: str, context: int
    ) -> None:
        if format not in FORMATS:
            raise ValueError(f"the format must be one of {', '.join(FORMATS)}, not {format!r}")
        self.packed, self.dtype, self.device = format == "q4_0", FORMATS[format], ff.device()
        config = {**USUAL, **config, **config.get("rope_parameters", {})}
        check_config(config, 32 if self.packed else RUN)
        if not 0 < context <= (most := config["max_position_embeddings"]):
            raise ValueError(f"the model takes 1 to {most} tokens in all, not {context}")
        self.context, self.eps = context, config["rms_norm_eps"]
        self.theta = config["rope_theta"]
        self.heads, self.kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
        self.size = config["hidden_size"] // self.heads
        self.most_threads = GPU_THREADS if self.device.kind == "gpu" else CPU_THREADS
        self._load(config, weights)
        self.token, self.position = ff.zeros(1, i32), ff.zeros(1, i32)
        # The scores from which `token` was chosen.
        self.logits = ff.zeros(len(self.table), f32)
        # Turning (1, 0) gives the cosine and sine for every position.
        units = ff.zeros((context, self.size), f32)
        units[:, : self.size // 2] = 1.0
        self.turns = ops.rope(units, 1, self.size, self.theta)
        with ff.capture() as self.graph:
            self._step(config["intermediate_size"])

    def _load(self, config: Mapping[str, Any], weights: Mapping[str, NDArray[Any]]) -> None:
        def tensor(name: str, *shape: int) -> NDArray[Any]:
            if (found := weights.get(f"{name}.weight")) is None or found.shape != shape:
                raise ValueError(f"the weights have no {name}.weight of shape {shape}")
            return found

        def floats(name: str, *shape: int) -> DeviceArray:
            return ff.asarray(tensor(name, *shape)).astype(self.dtype)

        def matrix(prefix: str, cols: int, **rows: int) -> DeviceArray:
            parts = [tensor(f"{prefix}.{name}_proj", count, cols) for name, count in rows.items()]
            joined = ff.asarray(np.concatenate(parts))
            return ops.quantize(joined, "Q4_0").view(ff.u16) if self.packed else joined.astype(self.dtype)

        width, inner, keys = config["hidden_size"], config["intermediate_size"], self.kv_heads * self.size
        self.table = self.head = floats("model.embed_tokens", config["vocab_size"], width)
        if not config.get("tie_word_embeddings"):
            self.head = floats("lm_head", *self.table.shape)
        self.gain = floats("model.norm", width)
        self.layers = [
            Layer(
                floats(f"{layer}.input_layernorm", width),
                matrix(f"{layer}.self_attn", width, q=width, k=keys, v=keys),
                matrix(f"{layer}.self_attn", width, o=width),
                floats(f"{layer}.post_attention_layernorm", width),
                matrix(f"{layer}.mlp", width, gate=inner, up=inner),
                matrix(f"{layer}.mlp", inner, down=width),
                ff.zeros((2, self.kv_heads, self.context, self.size), self.dtype),
            )
            for layer in (f"model.layers.{index}" for index in range(config["num_hidden_layers"]))
        ]

    def generate(self, prompt: Sequence[int]) -> Iterator[int]:
        """The likeliest next token, again and again, until the context is full."""
        if not 0 < len(prompt) < self.context:
            raise ValueError(f"the prompt must have 1 to {self.context - 1} tokens, not {len(prompt)}")
        self.run = run = object()
        self._read(prompt)
        yield self.token.item()
        for _ in range(len(prompt) + 1, self.context):
            if self.run is not run:
                raise RuntimeError("a later prompt has taken over the model's cache")
            self.graph.replay()
            yield self.token.item()

    def _read(self, prompt: Sequence[int]) -> None:
        """Fill the caches, and choose the first token."""

        def linear(x: DeviceArray, weights: DeviceArray) -> Any:
            if self.packed:
                return ops.quantized_matmul(x, weights.view(ff.u8), "Q4_0")
            return ops.linear(x, weights)

        count, turned_heads = len(prompt), self.heads + self.kv_heads
        x = ops.embedding(self.table, ff.asarray(np.array(prompt, np.int32), device=self.device))
        for layer in self.layers:
            qkv = linear(ops.rms_norm(x, layer.attention_gain, self.eps), layer.qkv)
            turned = qkv[:, : turned_heads * self.size]
            ops.rope(turned, turned_heads, self.size, self.theta, out=turned)
            heads = qkv.reshape(count, -1, self.size).swapaxes(0, 1)
            keys, values = kept = layer.cache[:, :, :count]
            kept[...] = heads[self.heads :].reshape(kept.shape)
            mixed = ops.scaled_dot_product_attention(heads[: self.heads], keys, values, causal=True)
            x += linear(ops.merge_heads(mixed, 1, count, self.heads), layer.output)
            inner = ops.silu_mul(linear(ops.rms_norm(x, layer.mlp_gain, self.eps), layer.gate_up))
            x += linear(inner, layer.down)
        self._choose(x[-1])
        self.position[...] = count

    def _step(self, inner_size: int) -> None:
        """Take `token` at `position`, and leave the next of each."""
        x = ops.embedding(self.table, self.token)[0]
        queries, mixed = (ff.empty((self.heads, self.size), self.dtype) for _ in range(2))
        inner = ff.empty(inner_size, self.dtype)
        threads, pairs = self._threads(x), (self.heads + 2 * self.kv_heads, self.size // 2)
        team = self.size // RUN
        teams = max(self.most_threads // team, 1)
        for layer in self.layers:
            inputs = x, layer.attention_gain, layer.qkv, self.turns, self.position
            project_qkv(*inputs, queries, layer.cache, self.eps, threads, blocks=pairs)
            attend(queries, layer.cache, self.position, mixed, self.size, teams * team, blocks=self.heads)
            project_and_add(mixed.ravel(), layer.output, x, threads, blocks=len(x) // 2)
            project_and_gate(x, layer.mlp_gain, layer.gate_up, inner, self.eps, threads, blocks=inner_size)
            project_and_add(inner, layer.down, x, self._threads(inner), blocks=len(x) // 2)
        self._choose(x)
        self.position += 1

    def _choose(self, x: DeviceArray) -> None:
        pairs = -(-len(self.logits) // 2)
        project_logits(x, self.gain, self.head, self.logits, self.eps, self._threads(x), blocks=pairs)
        ops.argmax(self.logits, keepdims=True, out=self.token)

    def _threads(self, x: DeviceArray) -> int:
        """A thread for each run if possible, so that a kernel waits for memory only once."""
        return min(32 * -(-len(x) // (32 * RUN)), self.most_threads)
