"""A token of SmolLM2-135M's architecture, decoded by examples/models/llama.py. The weights are seeded."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import runpy
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from .. import inputs
from ..harness import Bench, Case
from ..results import Row, check
from ..timing import SCALES

_EXAMPLE = Path(__file__).resolve().parents[3] / "examples" / "models" / "llama.py"
_SMOLLM2: dict[str, Any] = {
    **{"model_type": "llama", "vocab_size": 49152, "hidden_size": 576, "intermediate_size": 1536},
    **{"num_hidden_layers": 30, "num_attention_heads": 9, "num_key_value_heads": 3},
    **{"rms_norm_eps": 1e-5, "rope_theta": 1e5, "max_position_embeddings": 8192, "tie_word_embeddings": True},
}
_TINY = _SMOLLM2 | {"vocab_size": 64, "hidden_size": 72, "intermediate_size": 64, "num_hidden_layers": 1}
_FULL_SIZE_FROM = SCALES["cpu"].elements
# The prompt's tokens, and those that are timed after the first.
_ON_GPU, _ELSEWHERE = (32, 128), (4, 3)
# What bf16's rounding may change a logit by, as a share of the logits' deviation.
_NOISE = 0.2

Weights = dict[str, NDArray[Any]]
# Given a prompt, yields each token with the logits that it was chosen from.
Decode = Callable[[list[int]], Iterator[tuple[int, Any]]]


def _seeded_weights(config: dict[str, Any]) -> Weights:
    width, inner = config["hidden_size"], config["intermediate_size"]
    keys = width // config["num_attention_heads"] * config["num_key_value_heads"]
    layer: dict[str, tuple[int, ...]] = {
        **{f"{norm}_layernorm": (width,) for norm in ("input", "post_attention")},
        **{f"self_attn.{name}_proj": (keys if name in "kv" else width, width) for name in "qkvo"},
        **{"mlp.gate_proj": (inner, width), "mlp.up_proj": (inner, width), "mlp.down_proj": (width, inner)},
    }
    shapes = {"embed_tokens": (config["vocab_size"], width), "norm": (width,)}
    shapes |= {
        f"layers.{i}.{name}": layer[name] for i in range(config["num_hidden_layers"]) for name in layer
    }
    random, weights = np.random.default_rng(0), {}
    for name, shape in shapes.items():
        values = inputs.normal(random, int(np.prod(shape))).reshape(shape) / shape[-1] ** 0.5
        weights[f"model.{name}.weight"] = (values + (len(shape) == 1)).astype(ml_dtypes.bfloat16)
    return weights


def _exact_logits(config: dict[str, Any], weights: Weights, tokens: list[int], first: int) -> Any:
    """Those after each token from `first` on, in f64 and with no cache."""
    count, heads = len(tokens), config["num_attention_heads"]
    size = config["hidden_size"] // heads
    turns = np.exp(1j * np.outer(range(count), config["rope_theta"] ** -(np.arange(0, size, 2) / size)))

    def weight(name: str) -> Any:
        return weights[f"model.{name}.weight"].astype(np.float64)

    def norm(x: Any, name: str) -> Any:
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + config["rms_norm_eps"]) * weight(name)

    def split(x: Any, name: str) -> Any:
        y = (x @ weight(name).T).reshape(count, -1, size).swapaxes(0, 1)
        return y.repeat(heads // len(y), 0)

    x = weight("embed_tokens")[tokens]
    for layer in (f"layers.{i}" for i in range(config["num_hidden_layers"])):
        h = norm(x, f"{layer}.input_layernorm")
        q, k, v = (split(h, f"{layer}.self_attn.{name}_proj") for name in "qkv")
        q, k = ((y[..., : size // 2] + 1j * y[..., size // 2 :]) * turns for y in (q, k))
        shares = np.tril(np.exp((q @ k.conj().mT).real / size**0.5))
        mixed = (shares / shares.sum(-1, keepdims=True) @ v).swapaxes(0, 1).reshape(count, -1)
        x = x + mixed @ weight(f"{layer}.self_attn.o_proj").T
        h = norm(x, f"{layer}.post_attention_layernorm")
        gate, up = (h @ weight(f"{layer}.mlp.{name}_proj").T for name in ("gate", "up"))
        x = x + (gate / (1 + np.exp(-gate)) * up) @ weight(f"{layer}.mlp.down_proj").T
    return norm(x[first:], "norm") @ weight("embed_tokens").T


def _with_transformers(torch: Any, config: dict[str, Any], tensors: dict[str, Any]) -> Callable[..., Any]:
    transformers = importlib.import_module("transformers")
    table = tensors["model.embed_tokens.weight"]
    with table.device:
        settings = transformers.AutoConfig.for_model(**config)
        model = transformers.AutoModelForCausalLM.from_config(settings, dtype=table.dtype).eval()
    model.load_state_dict(tensors | {"lm_head.weight": table})

    def forward(tokens: Any, cache: Any) -> Any:
        # By position, as the cache's name differs between versions.
        return model(tokens, None, None, cache, use_cache=True)[:2]

    return forward


def _with_torch(torch: Any, config: dict[str, Any], tensors: dict[str, Any]) -> Callable[..., Any]:
    """The model in plain eager ops. It has fewer of them than `transformers`, and no modules."""
    functional, table = torch.nn.functional, tensors["model.embed_tokens.weight"]
    size = config["hidden_size"] // config["num_attention_heads"]
    rates = config["rope_theta"] ** -(torch.arange(0, size, 2, device=table.device).repeat(2) / size)

    def norm(x: Any, name: str) -> Any:
        return functional.rms_norm(x, x.shape[-1:], tensors[f"{name}.weight"], config["rms_norm_eps"])

    def linear(x: Any, name: str) -> Any:
        return functional.linear(x, tensors[f"{name}_proj.weight"])

    def forward(tokens: Any, cache: Any) -> Any:
        past, kept = cache[0][0].shape[2] if cache else 0, []
        angles = torch.outer(torch.arange(past, past + tokens.shape[1], device=table.device), rates)
        x, cos, sin = table[tokens], angles.cos().to(table.dtype), angles.sin().to(table.dtype)
        for index in range(config["num_hidden_layers"]):
            layer = f"model.layers.{index}"
            h = norm(x, f"{layer}.input_layernorm")
            q, k, v = (
                linear(h, f"{layer}.self_attn.{n}").unflatten(2, (-1, size)).transpose(1, 2) for n in "qkv"
            )
            q, k = (
                y * cos + torch.cat([-y[..., size // 2 :], y[..., : size // 2]], -1) * sin for y in (q, k)
            )
            if cache:
                k, v = torch.cat([cache[index][0], k], 2), torch.cat([cache[index][1], v], 2)
            kept.append((k, v))
            mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=not cache, enable_gqa=True)
            x = x + linear(mixed.transpose(1, 2).flatten(2), f"{layer}.self_attn.o")
            h = norm(x, f"{layer}.post_attention_layernorm")
            h = functional.silu(linear(h, f"{layer}.mlp.gate")) * linear(h, f"{layer}.mlp.up")
            x = x + linear(h, f"{layer}.mlp.down")
        return functional.linear(norm(x, "model.norm"), table), kept

    return forward


def _peer_decoder(
    bench: Bench, build: Callable[..., Any], config: dict[str, Any], weights: Weights
) -> Decode:
    torch = importlib.import_module("torch")
    tensors = {name: bench.tensors(w.view(np.int16))[0].view(torch.bfloat16) for name, w in weights.items()}
    forward = build(torch, config, tensors)

    def decode(prompt: list[int]) -> Iterator[tuple[int, Any]]:
        tokens, cache = torch.tensor([prompt], device=bench.torch_device), None
        while True:
            with torch.inference_mode():
                logits, cache = forward(tokens, cache)
                tokens = logits[:, -1:].argmax(-1)
            yield tokens.item(), logits[0, -1]

    return decode


def _decoding(bench: Bench) -> Iterator[Row]:
    if not _EXAMPLE.is_file():
        raise FileNotFoundError(
            "this runs examples/models, so it needs fourfold installed from a checkout with -e"
        )
    config = _SMOLLM2 if bench.scale.elements >= _FULL_SIZE_FROM else _TINY
    length, steps = _ON_GPU if bench.device.kind == "gpu" else _ELSEWHERE
    prompt = np.random.default_rng(1).integers(config["vocab_size"], size=length).tolist()
    weights = _seeded_weights(config)

    def measure(decode: Decode) -> float:
        """Wall-clock seconds for a token, each of which the host waits for."""
        run = decode(prompt)
        results = [next(run) for _ in range(1 + steps)]
        tokens, last = [token for token, _ in results], results[-1][1]
        exact = _exact_logits(config, weights, prompt + tokens[:-1], length - 1)
        check(last.tolist(), exact[-1], atol=_NOISE * exact.std())
        check(exact[range(len(tokens)), tokens], exact.max(1), atol=_NOISE * exact.std())
        times = []
        for _ in range(bench.scale.repeats):
            next(run := decode(prompt))
            start = time.perf_counter()
            for _ in range(steps):
                next(run)
            times.append((time.perf_counter() - start) / steps)
        return statistics.median(times)

    def time_peer(build: Callable[..., Any], torch: Any = None) -> float:
        return measure(_peer_decoder(bench, build, config, weights))

    model = runpy.run_path(str(_EXAMPLE))["Llama"](config, weights, "bf16", length + 1 + steps)
    seconds = measure(lambda prompt: ((token, model.logits) for token in model.generate(prompt)))
    work = f"{'135M' if config is _SMOLLM2 else 'tiny'}, bf16, seeded weights"
    row = functools.partial(Row, seconds, sum(w.nbytes for w in weights.values()), work=work)
    target = bench.speed_target(5.0)
    yield row(bench.torch_peer("decoding", functools.partial(time_peer, _with_torch)), target)
    if bench.torch_device and importlib.util.find_spec("transformers"):
        yield row(bench.peer("transformers", "decoding", lambda: time_peer(_with_transformers)), target)


CASES = [Case("SmolLM2 decoding", _decoding)]
