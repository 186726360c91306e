"""Balls on a chequered floor, drawn by marching rays through a distance field.

    python examples/raymarch.py [--height 400] [--angle 0.5] [--plot raymarch.png]

browser/raymarch.html runs the same kernel in a web page.
"""

import argparse
import math
from typing import NamedTuple

import numpy as np
from PIL import Image

import fourfold as ff
from fourfold import Array, Const, f32, u8, vec3


class Ball(NamedTuple):
    centre: vec3
    radius: f32


BALLS = Ball(vec3(0, 1, 0), 1.0), Ball(vec3(1.6, 0.5, -0.8), 0.5), Ball(vec3(-1.7, 0.7, 0.4), 0.7)
SUN, SKY = ff.normalize(vec3(0.6, 0.9, -0.5)), vec3(0.7, 0.8, 1.0)
NEAR, FAR = 1e-4, 20.0


@ff.func
def distance(p: vec3) -> f32:
    """How far a point is from the nearest surface."""
    nearest = p.y
    for ball in BALLS:
        nearest = min(nearest, ff.length(p - ball.centre) - ball.radius)
    return nearest


# At a surface, the slope of the distance is the normal.
normal_at = ff.grad(distance)


@ff.func
def march(origin: vec3, direction: vec3, steps: int) -> f32:
    """How far a ray goes, up to FAR."""
    travelled = 0.0
    for _ in range(steps):
        gap = distance(origin + travelled * direction)
        if gap < NEAR or travelled > FAR:
            break
        travelled += gap
    return min(travelled, FAR)


@ff.func
def shade(p: vec3, steps: int) -> vec3:
    normal, paint = normal_at(p), vec3(1.0, 0.45, 0.25)
    if p.y < NEAR:
        paint = vec3(0.9 if (math.floor(p.x) + math.floor(p.z)) % 2 else 0.5)
    is_lit = march(p + 0.01 * normal, SUN, steps) == FAR
    return paint * (0.3 + (0.7 * max(ff.dot(normal, SUN), 0.0) if is_lit else 0.0))


@ff.kernel
def render(image: Array[u8], angle: f32, STEPS: Const[int] = 200) -> None:
    """Draw the scene as RGBA pixels, from a camera that circles it."""
    row, col = ff.global_id(0), ff.global_id(1)
    height, width, _ = image.shape
    eye = vec3(5 * math.sin(angle), 2.5, -5 * math.cos(angle))
    ahead = ff.normalize(vec3(0, 0.7, 0) - eye)
    right = ff.normalize(ff.cross(vec3(0, 1, 0), ahead))
    across, down = (col + 0.5 - width / 2) / height, (row + 0.5 - height / 2) / height
    direction = ff.normalize(ahead + across * right - down * ff.cross(ahead, right))
    travelled = march(eye, direction, STEPS)
    colour = SKY
    if travelled < FAR:
        haze = (travelled / FAR) ** 2
        colour = (1 - haze) * shade(eye + travelled * direction, STEPS) + haze * SKY
    for channel in ff.unroll(range(3)):
        image[row, col, channel] = u8(255 * colour[channel] + 0.5)
    image[row, col, 3] = 255


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--height", type=int, default=400, help="in pixels")
    parser.add_argument("--angle", type=float, default=0.5, help="of the camera, in radians")
    parser.add_argument("--plot", default="raymarch.png", help="where to save the picture")
    options = parser.parse_args(arguments)
    if options.height < 1:
        parser.error("--height must be at least 1")
    image = np.empty((options.height, options.height * 3 // 2, 4), np.uint8)
    render(image, options.angle, threads=image.shape[:2])
    Image.fromarray(image).save(options.plot)
    print(f"Drawn on {ff.device()}. Saved {options.plot}.")


if __name__ == "__main__":
    main()
