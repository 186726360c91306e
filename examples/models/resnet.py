"""Classify pictures with one of timm's ResNets of basic blocks: python resnet.py cat.jpg"""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import checkpoints
import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

import fourfold as ff
from fourfold import DeviceArray, ops

MODEL = "timm/resnet18.a1_in1k"
# The blocks in each stage.
DEPTHS = {"resnet18": (2, 2, 2, 2), "resnet34": (3, 4, 6, 3)}


class ResNet:
    """A model on the current device. Channels come last, as convolutions are quickest so."""

    def __init__(self, model: str) -> None:
        config = checkpoints.read_json(model, "config.json")
        if (kind := config.get("architecture")) not in DEPTHS:
            raise ValueError(f"the model's architecture must be {' or '.join(DEPTHS)}, not {kind!r}")
        self.depths, self.settings = DEPTHS[kind], config["pretrained_cfg"]
        self.mean, self.deviation = ff.asarray([self.settings["mean"], self.settings["std"]], ff.f32)
        self.weights = {
            name: ff.asarray(tensor.transpose(2, 3, 1, 0) if tensor.ndim == 4 else tensor).astype(ff.f32)
            for name, tensor in checkpoints.read_weights(model).items()
            if not name.endswith("num_batches_tracked")
        }

    def read_picture(self, path: Path) -> NDArray[np.uint8]:
        """The middle of a picture, at the size that the model was trained on."""
        with Image.open(path) as file:
            picture = ImageOps.exif_transpose(file).convert("RGB")
        side = self.settings["input_size"][-1]
        shorter = int(side / self.settings["crop_pct"])
        size = [length * shorter // min(picture.size) for length in picture.size]
        left, top = (round((length - side) / 2) for length in size)
        picture = picture.resize(size, Image.Resampling[self.settings["interpolation"].upper()])
        return np.asarray(picture.crop((left, top, left + side, top + side)))

    def __call__(self, pictures: DeviceArray) -> Any:
        """The logits, for bytes of shape (pictures, rows, columns, 3)."""
        x = (pictures.astype(ff.f32) / 255 - self.mean) / self.deviation
        x = ops.max_pool2d_nhwc(ops.relu(self._convolve(x, "conv1", "bn1", 2)), 3, 2, 1)
        for stage, depth in enumerate(self.depths, 1):
            for index in range(depth):
                x = self._block(x, f"layer{stage}.{index}", 2 if stage > 1 and index == 0 else 1)
        return ops.linear(ops.mean(x, axis=(1, 2)), *self._named("fc", "weight", "bias"))

    def _block(self, x: DeviceArray, name: str, stride: int) -> Any:
        y = ops.relu(self._convolve(x, f"{name}.conv1", f"{name}.bn1", stride))
        y = self._convolve(y, f"{name}.conv2", f"{name}.bn2", 1)
        if stride > 1:
            x = self._convolve(x, f"{name}.downsample.0", f"{name}.downsample.1", stride)
        return ops.relu(x + y)

    def _convolve(self, x: DeviceArray, convolution: str, norm: str, stride: int) -> Any:
        (weight,) = self._named(convolution, "weight")
        y = ops.conv2d_nhwc(x, weight, stride=stride, padding=len(weight) // 2)
        scale, shift, mean, variance = self._named(norm, "weight", "bias", "running_mean", "running_var")
        return ops.batch_norm(y, scale, shift, mean, variance)

    def _named(self, layer: str, *parts: str) -> list[DeviceArray]:
        try:
            return [self.weights[f"{layer}.{part}"] for part in parts]
        except KeyError as error:
            raise ValueError(f"the weights have no {error.args[0]}") from None


def classify(model: str, paths: Sequence[Path], labels: Path | None) -> None:
    network = ResNet(model)
    names = labels.read_text("utf-8-sig").splitlines() if labels else []
    for path in paths:
        (chances,) = ops.softmax(network(ff.asarray(network.read_picture(path)[None])))
        if labels and len(names) < len(chances):
            raise ValueError(f"'{labels}' has {len(names)} lines, but there are {len(chances)} classes")
        best, classes = ops.topk(chances, min(5, len(chances)))
        print(path)
        for chance, index in zip(best.tolist(), classes.tolist(), strict=True):
            print(f"{chance:8.1%}  {names[index] if labels else f'class {index}'}")


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Print each picture's five likeliest classes.")
    parser.add_argument("pictures", nargs="+", type=Path)
    parser.add_argument("--model", default=MODEL, help="a folder, or a name on Hugging Face")
    parser.add_argument("--labels", type=Path, help="a file with a line for each class")
    options = parser.parse_args(arguments)
    try:
        classify(options.model, options.pictures, options.labels)
    except (OSError, ValueError, ff.DeviceError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
