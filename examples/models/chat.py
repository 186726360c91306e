"""Stream a language model's answer to a question: python chat.py "Why is the sky blue?" """

import argparse
import itertools
import json
import sys
import time
from collections.abc import Sequence

import checkpoints
from jinja2.sandbox import ImmutableSandboxedEnvironment
from llama import FORMATS, Llama
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

import fourfold as ff

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def as_prompt(model: str, question: str) -> str:
    """The question in the model's own chat template."""
    settings = checkpoints.read_json(model, "tokenizer_config.json")
    source = settings.get("chat_template") or checkpoints.read_text(model, "chat_template.jinja")
    template = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True).from_string(source)
    messages = [{"role": "user", "content": question}]
    return template.render(settings, messages=messages, add_generation_prompt=True)


def answer(model: str, question: str, format: str, most_tokens: int) -> None:
    if most_tokens < 1:
        raise ValueError(f"--tokens must be at least 1, not {most_tokens}")
    config = checkpoints.read_json(model, "config.json")
    tokenizer = Tokenizer.from_str(json.dumps(checkpoints.read_json(model, "tokenizer.json")))
    prompt = tokenizer.encode(as_prompt(model, question), add_special_tokens=False).ids
    llama = Llama(config, checkpoints.read_weights(model), format, len(prompt) + most_tokens)
    ends = config.get("eos_token_id")
    ends = ends if isinstance(ends, list) else [ends]
    # A character may span several tokens, so the stream holds back what is not yet whole.
    stream, times = DecodeStream(skip_special_tokens=True), []
    for token in itertools.takewhile(lambda token: token not in ends, llama.generate(prompt)):
        print(stream.step(tokenizer, token) or "", end="", flush=True)
        times.append(time.perf_counter())
    print()
    if len(times) > 1:
        speed = (len(times) - 1) / (times[-1] - times[0])
        print(f"{len(times)} tokens, {speed:.1f} a second, on {ff.device()}", file=sys.stderr)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Stream a language model's answer to a question.")
    parser.add_argument("question")
    parser.add_argument("--model", default=MODEL, help="a folder, or a name on Hugging Face")
    parser.add_argument("--format", default="bf16", type=str.lower, choices=FORMATS)
    parser.add_argument("--tokens", default=256, type=int, help="the most to generate")
    options = parser.parse_args(arguments)
    try:
        answer(options.model, options.question, options.format, options.tokens)
    except (OSError, ValueError, ff.DeviceError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
