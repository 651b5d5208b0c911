"""Simulated heads with labels, on the segmentation network's grid."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from nibabel.affines import from_matvec
from scipy.spatial.transform import Rotation
from torch import Tensor
from torch.utils.data import Dataset

from gambas_app.anatomy import growth
from gambas_app.anatomy.head import TissueMap
from gambas_app.anatomy.label_maps import load_label_map
from gambas_app.anatomy.tissues import BRAIN_TISSUE, FLUIDS, Tissue, make_tissue_indicator
from gambas_app.enhancement.enhancer import Enhancer
from gambas_app.enhancement.models import resolve_model
from gambas_app.imaging.intensity import compute_robust_max
from gambas_app.imaging.separable import blur_array, draw_smooth_noise
from gambas_app.imaging.volume import Grid, Volume, find_bounding_box
from gambas_app.networks.segmenter import CLASS_COUNT, CONTEXT_STRIDE, compute_overviews
from gambas_app.segmentation.unet_input import get_maturity, make_network_grid, normalize_intensity
from gambas_app.simulation.borders import add_unlabeled_structures
from gambas_app.simulation.detail import add_texture
from gambas_app.simulation.scanner import (
    Acquisition,
    apply_bias_field,
    apply_long_echo_contrast,
    simulate_acquisition,
)
from gambas_app.simulation.septum import add_septum
from gambas_app.simulation.subject import SubjectParameters, render_sided_head

_NEWBORN_MAP_PROBABILITY, _NEWBORN_MAP_MAX_MONTHS = 0.3, 2.0
_UNKNOWN_AGE_PROBABILITY = 0.15
# At term; both fall to 0 at two years. In colpocephaly, the ventricles enlarge most at the back.
_LOW_CONTRAST_PROBABILITY, _COLPOCEPHALY_PROBABILITY = 0.35, 0.18


class LabeledHead(NamedTuple):
    """Images of one head, with their targets."""

    images: Tensor  # (image, i, j, k), normalised: a low-field scan, then a sharper image
    overviews: Tensor
    classes: Tensor  # (i, j, k)
    is_right: Tensor
    coarse_fractions: Tensor  # (i, j, k, class), at `CONTEXT_STRIDE`
    maturity: float


@dataclass
class LabeledHeadDataset(Dataset[LabeledHead]):
    """Simulates the head of each index from adults' `label_map_paths` and `newborn_map_path`."""

    label_map_paths: Sequence[Path]
    newborn_map_path: Path  # written by scripts/build_newborn.py
    seed: int
    enhanced_fraction: float  # of the second images; the rest are high-field
    _label_maps: dict[Path, TissueMap] = field(default_factory=dict)

    def __getitem__(self, index: int) -> LabeledHead:
        rng = np.random.default_rng([self.seed, index])
        age_months = _draw_age(rng)
        subject = _draw_subject(rng, age_months)
        if age_months < _NEWBORN_MAP_MAX_MONTHS and rng.random() < _NEWBORN_MAP_PROBABILITY:
            source = self._newborn_map
        else:
            source = self._get_label_map(self.label_map_paths[index % len(self.label_map_paths)])
        grid = _draw_grid(rng, subject.volume_ml)
        image, tissues, is_right = render_sided_head(source, subject, grid)
        image, tissues = add_septum(image, tissues, is_right, subject, rng)
        image = add_unlabeled_structures(image, tissues, subject, rng)
        image = add_texture(image, tissues, subject, rng)
        classes = tissues.data * (tissues.data < CLASS_COUNT)
        if not subject.has_scalp and rng.random() < 0.5:
            mask = _draw_tight_brain_mask(classes, rng)
            image, classes = image.with_data(image.data * mask), classes * mask

        scan = _simulate_low_field(image, rng)
        low_field = scan.resample_to(grid, "cubic" if rng.random() < 0.8 else "linear", extend=True)
        sharper = (
            self._enhance_scan(scan, low_field, classes > 0)
            if rng.random() < self.enhanced_fraction
            else _simulate_high_field(image, rng)
        )
        images = np.stack([low_field.data, sharper.data])
        if rng.random() < 0.3:  # the field of view ends below the brain, or cuts it slightly
            _, y, z = np.indices(grid.shape, sparse=True)
            fov_mask = z + rng.normal(0, 0.15) * (y - grid.shape[1] / 2) > rng.uniform(-6, 16)
            images, classes = images * fov_mask, classes * fov_mask
        if rng.random() <= _UNKNOWN_AGE_PROBABILITY:
            age_months = growth.estimate_age_months(subject.volume_ml)
        normalized = torch.from_numpy(np.stack([normalize_intensity(data) for data in images]))
        return LabeledHead(
            normalized.half(),
            compute_overviews(normalized),
            torch.from_numpy(classes),
            torch.from_numpy(is_right),
            compute_class_fractions(torch.from_numpy(classes), CONTEXT_STRIDE).movedim(0, -1),
            get_maturity(age_months),
        )

    def _get_label_map(self, path: Path) -> TissueMap:
        if path not in self._label_maps:
            self._label_maps[path] = load_label_map(path)
        return self._label_maps[path]

    @cached_property
    def _newborn_map(self) -> TissueMap:
        with np.load(self.newborn_map_path) as file:
            tissues = Volume(file["tissues"], file["affine"])
            return TissueMap(tissues, None, file["is_right"], file["texture"], age_months=0)

    @cached_property
    def _enhancer(self) -> Enhancer:
        return Enhancer.load(resolve_model("starter", None), device="cpu")

    def _enhance_scan(self, scan: Volume, low_field: Volume, brain_mask: np.ndarray) -> Volume:
        """Return `low_field` with the starter's result for `scan` in a box around `brain_mask`."""
        box = find_bounding_box(brain_mask, 4)
        target = low_field.crop_to(box).grid
        grid = Grid((1, 1, 1), np.eye(4)).fit_to_points(
            low_field.grid.to_world(np.argwhere(brain_mask)[::50])
        )
        grid = grid.fit_to_points(np.vstack([grid.corners - 6, grid.corners + 6]))
        enhanced = self._enhancer.enhance_volume(scan.resample_to(grid, "cubic", extend=True))
        enhanced = self._enhancer.postprocess_volume(enhanced, scan).resample_to(target, "cubic")
        data = low_field.data.copy()
        data[box] = np.where(enhanced.data == 0, data[box], enhanced.data)
        return low_field.with_data(data)


def compute_class_fractions(classes: Tensor, stride: int) -> Tensor:
    """Return each class's fraction (class, i, j, k) of the blocks of `stride` voxels."""
    return torch.cat(
        [F.avg_pool3d((classes[None] == value).float(), stride) for value in range(CLASS_COUNT)]
    )


def _draw_age(rng: np.random.Generator) -> float:
    if (choice := rng.random()) < 0.33:
        return rng.triangular(growth.YOUNGEST_MONTHS - 0.3, 0.3, 1.5)
    if choice < 0.68:
        return float(np.exp(rng.uniform(np.log(1.5), np.log(48))))
    return float(np.exp(rng.uniform(np.log(48), np.log(900))))


def _draw_subject(rng: np.random.Generator, age_months: float) -> SubjectParameters:
    subject = SubjectParameters.draw_varied(rng, age_months)
    signal = subject.signal.copy()
    # Myelination may be early or late, and low field reduces the contrast that it gives.
    ratio = signal[Tissue.WHITE] / signal[Tissue.CORTEX]
    exponent = rng.uniform(0.65, 1.4) if ratio > 1 else rng.uniform(0.45, 1.25)
    signal[Tissue.WHITE] = min(signal[Tissue.CORTEX] * ratio**exponent, 0.9)
    # In real 64 mT scans of adults, CSF is five to six times as bright as white matter. In a
    # preterm brain, it may be less than 1.5 times as bright as white matter or cortex.
    is_solid, newborn_weight = make_tissue_indicator(FLUIDS) == 0, subject.shape.newborn_weight
    if rng.random() < _LOW_CONTRAST_PROBABILITY * newborn_weight:
        signal[is_solid] **= rng.uniform(0.5, 1)
    else:
        typical_white = growth.get_t2w_intensities(age_months)[Tissue.WHITE]
        signal[is_solid] *= typical_white ** rng.uniform(0, 0.65 - 0.3 * newborn_weight)
    signal[Tissue.SOFT_TISSUE :] *= np.exp(rng.normal(-0.1, 0.45))
    shape = subject.shape
    if rng.random() < _COLPOCEPHALY_PROBABILITY * newborn_weight:
        shape = replace(
            shape.with_enlarged_ventricles(rng.uniform(0.8, 2.3)),
            ventricle_gradient=shape.ventricle_gradient + np.array([0, rng.uniform(0, 0.012), 0]),
        )
    return replace(
        subject,
        shape=shape,
        signal=signal,
        proportions=np.sign(subject.proportions),  # registration removes the rest
        blur_sigma_mm=rng.uniform(0.25, 0.55),
        lesions=int(rng.choice([0, 3, 12], p=[0.75, 0.15, 0.1])),
        has_scalp=bool(rng.random() < 0.65),
        sulcus_mm=max(rng.uniform(-0.2, 1.6), 0),
        has_varied_cortex=True,
    )


def _draw_grid(rng: np.random.Generator, volume_ml: float) -> Grid:
    """Draw the network's grid for a head of `volume_ml`, as an imperfect registration places it."""
    relative_size = (volume_ml / growth.get_typical_icv_ml(growth.ADULT_MONTHS)) ** (1 / 3)
    rotation = Rotation.from_rotvec(rng.normal(0, (5, 3, 3)), degrees=True).as_matrix()
    scaling = np.diag(np.exp(rng.normal(0, 0.018, 3) + rng.normal(0.01, 0.03)))
    transform = from_matvec(
        rotation @ (scaling + rng.normal(0, 0.012, (3, 3))), relative_size * rng.normal(0, 2, 3)
    )
    return make_network_grid(relative_size).apply_transform(transform)


def _draw_tight_brain_mask(classes: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Draw the mask of a brain extraction that removes the outer CSF."""
    brain = BRAIN_TISSUE[classes]
    surface = blur_array(brain, rng.uniform(1.5, 4)) + 0.04 * draw_smooth_noise(
        rng, brain.shape, 10
    )
    is_enclosed = (classes > 0) & (classes != Tissue.CSF)  # tissue and ventricles
    return (surface > rng.uniform(0.25, 0.5)) | is_enclosed | (blur_array(is_enclosed, 8) > 0.7)


def _simulate_low_field(image: Volume, rng: np.random.Generator) -> Volume:
    """Return a scan of `image`, in the world of `image`."""
    acquisition = Acquisition.draw_varied(rng)
    if rng.random() < 0.5:
        acquisition = acquisition.with_denoising(rng)
    if rng.random() < 0.15:  # the resolution of fused planes
        spacing = rng.uniform(1.2, 2.2)
        blur_mm = spacing * rng.uniform(0.45, 0.7)
        acquisition = replace(
            acquisition,
            pixel_mm=spacing,
            slice_mm=spacing,
            pixel_blur_mm=blur_mm,
            slice_blur_mm=blur_mm,
            slice_box_mm=0,
        )
    if rng.random() < 0.06:
        acquisition = replace(acquisition, motion=rng.uniform(0.3, 1.2))
    if rng.random() < 0.35:
        image = apply_long_echo_contrast(image, rng)
    scan = simulate_acquisition(apply_bias_field(image, rng, rng.uniform(0, 0.18)), acquisition)
    robust_max = compute_robust_max(scan.data)
    if rng.random() < 0.25:  # exported with a display window
        np.minimum(scan.data, robust_max * rng.uniform(0.7, 1.1), out=scan.data)
    if rng.random() < 0.25:  # exported with the air set to zero
        smoothed = scan.apply_gaussian(rng.uniform(1, 4)).data
        scan.data[smoothed < rng.uniform(0.02, 0.1) * robust_max] = 0
    return scan.apply_transform(np.linalg.inv(acquisition.get_pose(image.grid.center)))


def _simulate_high_field(image: Volume, rng: np.random.Generator) -> Volume:
    image = apply_bias_field(image, rng, rng.uniform(0, 0.12))
    sigma_mm = rng.uniform(0.1, 0.6, 3) + np.array(
        [0, 0, rng.uniform(0, 1.2) * (rng.random() < 0.3)]
    )
    noise = rng.standard_normal((2, *image.grid.shape), np.float32)
    noise *= rng.uniform(0, 0.03) * compute_robust_max(image.data)
    noisy = np.hypot(image.apply_gaussian(sigma_mm).data + noise[0], noise[1])
    return image.with_data(blur_array(noisy, rng.uniform(0.2, 0.55)))
