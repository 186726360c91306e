"""The picture of examples/raymarch.py, from exact intersections in f64 in place of marching."""

from pathlib import Path

import numpy as np
from scipy.ndimage import maximum_filter, minimum_filter

EXAMPLE = Path(__file__).parents[1] / "examples" / "raymarch.py"
_CENTRES, _RADII = np.array([(0, 1, 0), (1.6, 0.5, -0.8), (-1.7, 0.7, 0.4)]), np.array([1, 0.5, 0.7])
_SKY, _FAR, _FLOOR = np.array([0.7, 0.8, 1.0]), 20, 3


def _unit(v):
    return v / np.linalg.norm(v, axis=-1, keepdims=True)


def _hits(origin, direction):
    """How far each ray goes to each ball and to the floor, along a last axis."""
    origin, direction = np.broadcast_arrays(origin, direction)
    offset = _CENTRES - origin[..., None, :]
    along = (offset * direction[..., None, :]).sum(-1)
    with np.errstate(invalid="ignore", divide="ignore"):
        balls = along - np.sqrt(along**2 - (offset**2).sum(-1) + _RADII**2)
        lengths = np.concatenate([balls, -origin[..., 1:2] / direction[..., 1:2]], -1)
    return np.where(lengths > 0, lengths, np.inf)


def _traced(height, width, angle):
    eye, sun = np.array([5 * np.sin(angle), 2.5, -5 * np.cos(angle)]), _unit(np.array([0.6, 0.9, -0.5]))
    ahead, right = _unit((0, 0.7, 0) - eye), np.array([np.cos(angle), 0, np.sin(angle)])
    rows, cols = np.indices((height, width))[..., None] + 0.5
    rays = _unit(height * ahead + (cols - width / 2) * right + (rows - height / 2) * np.cross(right, ahead))
    lengths = _hits(eye, rays)
    met, length = lengths.argmin(-1)[..., None], np.minimum(lengths.min(-1, keepdims=True), _FAR)
    point = eye + length * rays
    normal = np.where(met == _FLOOR, (0, 1, 0), _unit(point - _CENTRES[met[..., 0] % 3]))
    is_odd = np.floor(point[..., ::2]).sum(-1, keepdims=True) % 2
    paint = np.where(met == _FLOOR, 0.5 + 0.4 * is_odd, (1, 0.45, 0.25))
    is_lit = np.isinf(_hits(point + 0.01 * normal, sun)).all(-1)
    light = 0.3 + 0.7 * is_lit * np.maximum(normal @ sun, 0)
    haze = (length / _FAR) ** 2
    return 255 * ((1 - haze) * paint * light[..., None] + haze * _SKY)


def assert_is_the_scene(image, angle):
    expected, colours = _traced(*image.shape[:2], angle), image[..., :3]
    assert (image[..., 3] == 255).all()
    is_wrong = abs(colours - expected).max(-1) > 1
    # A march stops just short of a surface, so a ray that grazes one, or an edge, may meet either side.
    contrast = maximum_filter(expected, (3, 3, 1)) - minimum_filter(expected, (3, 3, 1))
    assert is_wrong.mean() < 0.005 and (contrast.max(-1)[is_wrong] > 2).all()
