"""The order in which a Mamba layer visits the voxels of a feature map."""

from functools import lru_cache

import numpy as np

IntTriple = tuple[int, int, int]


@lru_cache(maxsize=16)
def compute_scan_order(shape: IntTriple, order: str) -> np.ndarray:
    """Return the flat C-order voxel index of each token in a feature map of `shape`.

    `order` is "raster" or "hilbert".
    """
    if order == "raster":
        return np.arange(np.prod(shape))
    # The authors map the curve's point (x, y, z) to the index (z, last - y, x).
    sides = np.array(shape[::-1])
    longest_axis = int(sides.argmax())
    axes = [longest_axis, *(axis for axis in range(3) if axis != longest_axis)]
    x, y, z = _generate_hilbert_curve(*map(tuple, np.diag(sides)[axes])).T
    return np.ravel_multi_index((z, shape[1] - 1 - y, x), shape)


@lru_cache(maxsize=4096)
def _generate_hilbert_curve(
    major_edge: IntTriple, second_edge: IntTriple, third_edge: IntTriple
) -> np.ndarray:
    """Return the (points, 3) generalised Hilbert curve (Červený) through a cuboid.

    The arguments are its signed edge vectors. The curve runs from the origin to the far end of
    `major_edge`. Results are cached because identical sub-cuboids recur.
    """
    edges = np.array([major_edge, second_edge, third_edge])
    sizes, steps = np.abs(edges).sum(axis=1), np.sign(edges)
    if (sizes > 1).sum() <= 1 or not sizes.all():
        return np.arange(sizes.prod())[:, None] * steps[sizes.argmax()]

    halves = edges // 2
    # Even half-lengths let adjacent sub-curves connect in unit steps.
    halves += steps * ((np.abs(halves).sum(axis=1) % 2 == 1) & (sizes > 2))[:, None]
    (a, b, c), (a1, b1, c1), (a2, b2, c2) = edges, halves, edges - halves
    (width, height, depth), (da, db, dc) = sizes, steps
    origin = np.zeros(3, int)
    if 2 * width > 3 * max(height, depth):
        sub_cuboids = [(origin, a1, b, c), (a1, a2, b, c)]
    elif 3 * height > 4 * depth:
        sub_cuboids = [(origin, b1, c, a1), (b1, a, b2, c), (a - da + b1 - db, -b1, c, -a2)]
    elif 3 * depth > 4 * height:
        sub_cuboids = [(origin, c1, a1, b), (c1, a, b, c2), (a - da + c1 - dc, -c1, -a2, b)]
    else:
        sub_cuboids = [
            (origin, b1, c1, a1),
            (b1, c, a1, b2),
            (b1 - db + c - dc, a, -b1, -c2),
            (a - da + b1 + c - dc, -c, -a2, b2),
            (a - da + b1 - db, -b1, c1, -a2),
        ]
    return np.concatenate(
        [
            start + _generate_hilbert_curve(*map(tuple, sub_edges))
            for start, *sub_edges in sub_cuboids
        ]
    )
