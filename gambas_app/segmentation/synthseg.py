"""SynthSeg 1.0 and 2.0 inference, reproducing each step of the authors' implementation."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import torch
from nibabel.affines import from_matvec
from scipy import ndimage
from torch import Tensor, nn

from gambas_app.anatomy.structures import CONTRALATERAL_LABELS, OTHER_CSF_LABEL, STRUCTURES
from gambas_app.imaging.volume import Grid, Volume, keep_largest_component
from gambas_app.networks.device import disable_tf32, resolve_device, run_with_cpu_fallback
from gambas_app.networks.fast.buffers import retain_freed_memory
from gambas_app.networks.fast.unet import accelerate_unets
from gambas_app.networks.synthseg import LEVEL_COUNT, ROBUST, VERSION_1, load_synthseg
from gambas_app.segmentation.result import Segmentation

Box = tuple[slice, ...]

_WHOLE_IMAGE = (slice(None),) * 3
_POOLING_STRIDE = 2 ** (LEVEL_COUNT - 1)
_MIN_CROP_MARGIN_MM = 8
# In the order of the network's channels.
LABELS = (0, *STRUCTURES)
VERSION_1_LABELS = tuple(label for label in LABELS if label != OTHER_CSF_LABEL)
# Label groups that must each form one connected component. Every other label except CSF must be
# connected by itself.
_CONNECTED_LABEL_GROUPS = ((2, 3, 4, 5), (7, 8), (41, 42, 43, 44), (46, 47))
_BLUR_OUTER_WEIGHT = 1 / (2 + np.e**2)  # outer weight of a three-tap Gaussian with sigma 0.5


@dataclass
class SynthSegSegmenter:
    """Runs a SynthSeg `network` on `device`, with the authors' pre- and postprocessing."""

    network: nn.Module
    device: torch.device
    robust: bool
    fast: bool
    engine: str = "fast"
    labels: tuple[int, ...] = LABELS  # of the network's output channels

    @classmethod
    def load(
        cls,
        weights: Path,
        *,
        robust: bool = False,
        fast: bool = False,
        engine: str = "fast",
        device: str = "auto",
    ) -> Self:
        """Load the Keras file `weights`, of version 1.0 or 2.0, for `engine` and `device`.

        `robust` selects the three-network cascade. `fast`, which `robust` implies, skips flip
        averaging and the per-structure connected-component filter.
        """
        synthseg = load_synthseg(weights, ROBUST if robust else None)
        labels = VERSION_1_LABELS if synthseg.networks[0].layout in VERSION_1 else LABELS
        network: nn.Module = synthseg
        resolved_device = resolve_device(device)
        if engine == "fast" and resolved_device.type == "cpu":
            network = accelerate_unets(network)
        return cls(network, resolved_device, robust, fast or robust, engine, labels)

    def segment(self, image: Volume, brain_points: np.ndarray | None = None) -> Segmentation:
        """Segment `image`, on its own grid if that is 1 mm and on a 1 mm grid otherwise.

        With `brain_points`, (n, 3) in world coordinates, only a box around them is segmented.
        """
        image = resample_to_1mm(image)
        ras_image = image.reorient()
        box = _WHOLE_IMAGE if brain_points is None else _find_crop(ras_image.grid, brain_points)
        posteriors = self.compute_posteriors(ras_image.data, box)
        labels = ras_image.with_data(np.zeros(ras_image.grid.shape, np.int16))
        channel_indices = torch.from_numpy(posteriors).max(0).indices.numpy()
        labels.data[box] = np.array(self.labels, np.int16)[channel_indices]
        volumes_mm3 = [
            channel.sum(dtype=np.float64) * image.grid.voxel_mm3 for channel in posteriors
        ]
        return Segmentation(
            image.with_data(labels.reorient(image.grid.axis_order).data),
            dict(zip(self.labels[1:], volumes_mm3[1:], strict=True)),
            version_suffix="v1" if self.labels == VERSION_1_LABELS else "",
        )

    def compute_posteriors(self, ras_data: np.ndarray, box: Box = _WHOLE_IMAGE) -> np.ndarray:
        """Return the (label, x, y, z) posteriors in `box` of `ras_data`, a 1 mm array in RAS order."""
        low, high = np.percentile(ras_data, [0.5, 99.5])
        scaled = (np.clip(ras_data[box], low, high) - low) / ((high - low) or 1)
        padding = [  # only where `box` reaches the edge of the array
            (before * (not axis.start), after * (axis.stop in (None, size)))
            for axis, size in zip(box, ras_data.shape, strict=True)
            for before, after in [_get_padding(size)]
        ]
        padded = np.pad(scaled.astype(np.float32), padding)
        crop_slices = (
            slice(None),
            *(slice(a, a + n) for (a, _), n in zip(padding, scaled.shape, strict=True)),
        )

        posteriors = self.predict_posteriors(torch.from_numpy(padded)).numpy()
        posteriors = posteriors[crop_slices] if self.fast else posteriors
        brain_mask = keep_largest_component(posteriors[1:].sum(0) > 0.25)
        for channel in posteriors[1:]:
            channel *= brain_mask & (channel > 0.2) if self.fast else brain_mask
        if not self.fast:
            _keep_largest_components(posteriors, self.labels)
            posteriors = posteriors[crop_slices]
        posteriors /= np.maximum(posteriors.sum(0), np.finfo(np.float32).tiny)
        return posteriors

    def predict_posteriors(self, image: Tensor) -> Tensor:
        """Return the (label, x, y, z) network output for the normalised, padded `image`."""
        with retain_freed_memory(self.engine == "fast"):
            posteriors = self._run_network(image)
            if not self.fast:
                labels = self.labels
                for label, channel in zip(labels, self._run_network(image.flip(0)), strict=True):
                    posteriors[labels.index(CONTRALATERAL_LABELS.get(label, label))].lerp_(
                        channel.flip(0), 0.5
                    )
            # The blur is linear and symmetric, so it commutes with flip averaging.
            if not self.robust:
                for channel in posteriors:
                    _blur_channel_(channel)
        return posteriors

    def _run_network(self, image: Tensor) -> Tensor:
        with torch.no_grad(), disable_tf32():
            output, self.device = run_with_cpu_fallback(
                self.network, image[None, None], self.device
            )
        return output[0]


def resample_to_1mm(image: Volume) -> Volume:
    """Resample `image` to 1 mm as SynthSeg does, unless its spacing is within 5 % of that."""
    spacing = image.grid.spacing
    if (np.abs(spacing - 1) <= 0.05).all():
        return image
    blurred = ndimage.gaussian_filter(image.data, np.where(spacing <= 1, 0.25 / spacing, 0))
    shape = tuple(np.ceil(spacing * image.grid.shape).astype(int).tolist())
    grid = Grid(shape, image.affine @ from_matvec(np.diag(1 / spacing), 0.5 / spacing - 0.5))
    return image.with_data(blurred).resample_to(grid, extend=True)


def _get_padding(size: int) -> tuple[int, int]:
    """Return the authors' padding before and after an axis of `size`."""
    total = max(-(-size // 32) * 32, 128) - size
    return total // 2, total - total // 2


def _find_crop(grid: Grid, brain_points: np.ndarray) -> Box:
    """Return a box around `brain_points` in which the network pools the same voxels as in `grid`."""
    indices, box = grid.to_index(brain_points), []
    for size, low, high in zip(grid.shape, indices.min(0), indices.max(0), strict=True):
        before, _ = _get_padding(size)
        start = math.floor((low + before - _MIN_CROP_MARGIN_MM) / _POOLING_STRIDE)
        stop = math.ceil((high + 1 + before + _MIN_CROP_MARGIN_MM) / _POOLING_STRIDE)
        start, stop = (n * _POOLING_STRIDE - before for n in (start, stop))
        box.append(slice(max(start, 0), min(stop, size)))
    return tuple(box)


def _blur_channel_(channel: Tensor) -> None:
    for axis, size in enumerate(channel.shape):
        weighted_neighbors = channel * _BLUR_OUTER_WEIGHT
        channel.mul_(1 - 2 * _BLUR_OUTER_WEIGHT)
        channel.narrow(axis, 1, size - 1).add_(weighted_neighbors.narrow(axis, 0, size - 1))
        channel.narrow(axis, 0, size - 1).add_(weighted_neighbors.narrow(axis, 1, size - 1))


def _keep_largest_components(posteriors: np.ndarray, labels: tuple[int, ...]) -> None:
    single_labels = [
        (n,)
        for n in STRUCTURES
        if n != OTHER_CSF_LABEL and not any(n in group for group in _CONNECTED_LABEL_GROUPS)
    ]
    for group in (*_CONNECTED_LABEL_GROUPS, *single_labels):
        channels = [posteriors[labels.index(label)] for label in group]
        component_mask = keep_largest_component(
            np.any([channel > 0.25 for channel in channels], axis=0)
        )
        for channel in channels:
            channel *= component_mask
