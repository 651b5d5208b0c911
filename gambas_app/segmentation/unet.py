"""Inference with our segmentation network, `--segmenter unet`."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Self

import numpy as np
import safetensors.torch
import torch
import torch.nn.functional as F
from einops import rearrange, repeat
from scipy import ndimage
from torch import Tensor

from gambas_app.anatomy import growth
from gambas_app.anatomy.registration import AtlasRegistration
from gambas_app.anatomy.structures import TISSUE_GROUPS
from gambas_app.anatomy.tissues import FREESURFER, INTRACRANIAL, Tissue, convert_labels_to_tissues
from gambas_app.imaging.volume import Grid, Volume, keep_largest_component
from gambas_app.networks.device import disable_tf32, resolve_device, run_with_cpu_fallback
from gambas_app.networks.fast.buffers import retain_freed_memory
from gambas_app.networks.fast.segmenter import accelerate_segmenter
from gambas_app.networks.segmenter import CLASS_COUNT, SegmenterNetwork, compute_overviews
from gambas_app.networks.state_dict import SkipInitialization, assign_weights
from gambas_app.segmentation.result import Segmentation, make_label_grid
from gambas_app.segmentation.unet_input import get_maturity, make_network_grid, normalize_intensity

_MIN_BRAIN_PROBABILITY = 0.03  # below which a voxel is background without further work
_BLOCKS_PER_CHUNK = 2048  # whose logits stay in the cache
_COMPACT_TISSUES = tuple(tissue for tissue in INTRACRANIAL if tissue >= Tissue.CEREBELLAR_WHITE)
_MIN_COMPONENT_FRACTION = 0.15  # of a compact tissue's largest component
_BALANCING_ITERATIONS, _BALANCING_VOXEL_COUNT, _MAX_LOG_WEIGHT = 12, 200_000, 1.5
# Indexed by `Tissue`, then by whether the voxel is on the right.
_LABELS = np.array([(0, 0), *((FREESURFER[t][0], FREESURFER[t][-1]) for t in INTRACRANIAL)], "i2")


@dataclass
class UnetSegmenter:
    """Runs `network` on `device`, which is the CPU after an out-of-memory fallback."""

    network: SegmenterNetwork
    device: torch.device
    engine: str = "fast"

    @classmethod
    def load(cls, weights: Path, engine: str = "fast", device: str = "auto") -> Self:
        """Load the safetensors file `weights` for `engine` and `device`."""
        with SkipInitialization():
            network = SegmenterNetwork()
        assign_weights(network, safetensors.torch.load_file(weights), weights)
        network, resolved_device = network.requires_grad_(False), resolve_device(device)
        if engine == "fast" and resolved_device.type == "cpu":
            network = accelerate_segmenter(network)
        return cls(network, resolved_device, engine)

    def segment(
        self, image: Volume, registration: AtlasRegistration, age_months: float
    ) -> Segmentation:
        """Label the T2w `image`, whose atlas `registration` places the network's grid.

        `age_months` is the subject's, not the template's, which would put steps in growth curves.
        The volumes are counts of the labelled voxels.
        """
        grid = make_network_grid(growth.get_relative_size(registration.age_months))
        grid = grid.apply_transform(registration.affine)
        resampled = image
        if image.grid.spacing.min() < 0.8 * grid.spacing.min():
            resampled = image.apply_antialiasing(float(grid.spacing.min()))
        probabilities = self.compute_probabilities(
            normalize_intensity(resampled.resample_to(grid, "cubic").data),
            get_maturity(age_months),
        )
        label_grid = make_label_grid(image.grid, registration.volume_ml)
        return build_segmentation(Volume(probabilities, grid.affine), label_grid)

    def compute_probabilities(self, normalized: np.ndarray, maturity: float) -> np.ndarray:
        """Return (i, j, k, class) probabilities for `normalized`, then that of the right side.

        The image and its mirror image are both labelled, so that neither side is favoured.
        """
        with torch.no_grad(), disable_tf32(), retain_freed_memory(self.engine == "fast"):
            probabilities, self.device = run_with_cpu_fallback(
                self.network,
                torch.from_numpy(normalized),
                self.device,
                partial(self._average_mirror_images, maturity),
            )
        return probabilities.numpy()

    def _average_mirror_images(self, maturity: float, image: Tensor) -> Tensor:
        network, positions = self.network, self.network.compute_positions()
        features, mirrored_features = (
            network(images, compute_overviews(images), image.new_tensor([maturity]), positions)[0]
            for images in (image[None], image.flip(0)[None])
        )
        features, mirrored_features = features[0], mirrored_features[0]
        result = image.new_zeros(*image.shape, CLASS_COUNT + 1)
        result[..., Tissue.BACKGROUND] = 1
        blocks = rearrange(result, "(i x) (j y) (k z) c -> i j k x y z c", x=2, y=2, z=2)
        for indices in self._find_brain_blocks(features).nonzero().split(_BLOCKS_PER_CHUNK):
            i, j, k = indices.T
            logits = network.predict_logits(features[i, j, k])
            mirrored = network.predict_logits(mirrored_features[-1 - i, j, k]).flip(1)
            is_right = (logits[..., -1:] - mirrored[..., -1:]).sigmoid()
            classes = logits.add_(mirrored).mul_(0.5)[..., :-1].softmax(-1)
            blocks[i, j, k] = torch.cat([classes, is_right], -1)
        return result

    def _find_brain_blocks(self, features: Tensor) -> Tensor:
        """Return the mask of `features` (i, j, k, channel) that may be brain, from every eighth."""
        logits = self.network.predict_logits(features[::2, ::2, ::2])[..., :-1]
        background = logits.softmax(-1)[..., Tissue.BACKGROUND].amin((-3, -2, -1))
        mask = F.max_pool3d(1 - background[None], 3, 1, 1) > _MIN_BRAIN_PROBABILITY
        return repeat(mask[0], "i j k -> (i 2) (j 2) (k 2)")


def build_segmentation(probabilities: Volume, grid: Grid) -> Segmentation:
    """Label `grid` from `probabilities`, the result of `compute_probabilities`."""
    brain = 1 - probabilities.data[..., Tissue.BACKGROUND]
    brain *= keep_largest_component(brain > _MIN_BRAIN_PROBABILITY)
    mask = probabilities.with_data(brain).resample_to(grid).data > _MIN_BRAIN_PROBABILITY
    samples = probabilities.sample_at(grid.to_world(np.argwhere(mask)))
    class_probabilities, is_right = samples[:, :-1], samples[:, -1] > 0.5
    tissues = np.zeros(grid.shape, np.uint8)
    tissues[mask] = class_probabilities.argmax(1)
    stray_indices = np.flatnonzero(_find_stray_voxels(tissues)[mask])
    class_probabilities[stray_indices, tissues[mask][stray_indices]] = 0
    classes = choose_unbiased_classes(class_probabilities)

    labels = np.zeros(grid.shape, np.int16)
    labels[mask] = _LABELS[classes, is_right.astype(int)]
    counts = np.bincount(labels[mask], minlength=_LABELS.max() + 1)
    return Segmentation(
        Volume(labels, grid.affine),
        {label: counts[label] * grid.voxel_mm3 for label in np.unique(_LABELS[1:]).tolist()},
        confidence=_estimate_dice(class_probabilities, classes),
    )


def choose_unbiased_classes(probabilities: np.ndarray) -> np.ndarray:
    """Return a class for each row of `probabilities`, such that the counts match the column sums.

    The most probable class alone would shrink thin and uncertain structures. So each class is
    weighted, by damped Newton steps on a subsample of the rows.
    """
    rows = probabilities[:: max(len(probabilities) // _BALANCING_VOXEL_COUNT, 1)]
    expected_counts, variances = rows.sum(0, dtype=float), (rows * (1 - rows)).sum(0, dtype=float)
    log_weights = np.zeros(rows.shape[1], np.float32)
    for _ in range(_BALANCING_ITERATIONS):
        counts = np.bincount((rows * np.exp(log_weights)).argmax(1), minlength=len(log_weights))
        log_weights += 0.4 * (expected_counts - counts) / (variances + 1)
        log_weights = log_weights.clip(-_MAX_LOG_WEIGHT, _MAX_LOG_WEIGHT)
    return (probabilities * np.exp(log_weights)).argmax(1)


def _find_stray_voxels(tissues: np.ndarray) -> np.ndarray:
    """Return the mask of the small islands of each compact tissue in `tissues`."""
    is_stray = np.zeros(tissues.shape, bool)
    for tissue, box in enumerate(ndimage.find_objects(tissues), 1):
        if box and tissue in _COMPACT_TISSUES:
            components, _ = ndimage.label(tissues[box] == tissue)
            sizes = np.bincount(components.ravel())
            is_small = sizes < _MIN_COMPONENT_FRACTION * sizes[1:].max()
            is_stray[box] |= is_small[components] & (components > 0)
    return is_stray


def _estimate_dice(probabilities: np.ndarray, classes: np.ndarray) -> dict[str, float]:
    """Return each tissue group's expected Dice if the truth were drawn from `probabilities`."""
    rows, classes = probabilities[::3], classes[::3]
    # Entry (a, b) sums the probability of class b over the voxels that are labelled a.
    confusion = np.eye(CLASS_COUNT, dtype=np.float32)[classes].T @ rows
    dice = {}
    for name, labels in TISSUE_GROUPS.items():
        members = np.unique(convert_labels_to_tissues(np.array(labels)))
        total = confusion[members].sum() + confusion[:, members].sum()
        dice[name] = float(2 * confusion[np.ix_(members, members)].sum() / max(total, 1))
    return dice
