"""A model's files, from a folder or by name from Hugging Face."""

import json
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  (it teaches NumPy bfloat16)
import safetensors
import safetensors.numpy
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray


def find(model: str, name: str) -> Path:
    if Path(model).is_dir():
        if not (path := Path(model, name)).is_file():
            raise FileNotFoundError(f"'{model}' has no {name}")
        return path
    try:
        return Path(hf_hub_download(model, name))
    except (OSError, ValueError) as error:
        raise FileNotFoundError(
            f"'{model}' is not a folder, and Hugging Face gave no {name} for it: {error}"
        ) from error


def read_text(model: str, name: str) -> str:
    return find(model, name).read_text("utf-8-sig")


def read_json(model: str, name: str) -> Any:
    try:
        return json.loads(read_text(model, name))
    except ValueError as error:
        raise ValueError(f"{name} of '{model}' is not JSON: {error}") from error


def read_weights(model: str) -> dict[str, NDArray[Any]]:
    try:
        return safetensors.numpy.load_file(find(model, "model.safetensors"))
    except safetensors.SafetensorError as error:
        raise ValueError(f"model.safetensors of '{model}' is damaged: {error}") from error
