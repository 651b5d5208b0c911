"""Simulated training pairs. Each is a block larger than a patch, from which several are cropped."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from scipy.spatial.transform import Rotation

from gambas_app.anatomy.growth import get_relative_size
from gambas_app.anatomy.head import TissueMap
from gambas_app.anatomy.tissues import INTRACRANIAL, make_tissue_indicator
from gambas_app.imaging.forward_model import fuse_scans
from gambas_app.imaging.intensity import IntensityNormalizer
from gambas_app.imaging.volume import Grid, Volume, make_centered_transform
from gambas_app.simulation.contrast_synthesis import ContrastSource
from gambas_app.simulation.detail import add_fine_detail
from gambas_app.simulation.scanner import (
    SLICE_AXIS,
    Acquisition,
    apply_bias_field,
    apply_long_echo_contrast,
    apply_low_field_contrast,
    simulate_acquisition,
)
from gambas_app.simulation.subject import SubjectParameters, render_head
from gambas_app.training.recipe import Recipe

AGE_RANGE_MONTHS = (0.0, 960.0)
_MIN_BLOCK_SIZE = 88
_MARGIN = 6  # voxels at a block's faces, where the slice profile reaches outside it


@dataclass(frozen=True)
class Simulator:
    """Simulates blocks from `sources`: label maps, real T1w brains, or prepared pairs' targets."""

    recipe: Recipe
    sources: Sequence[TissueMap | ContrastSource | Path]

    def simulate_block(self, rng: np.random.Generator) -> np.ndarray:
        """Simulate a block of shape (channel, n, n, n) in RAS order, determined by `rng`.

        The channels are input and target, in about [-1, 1], then the loss weights if any.
        """
        size = max(_MIN_BLOCK_SIZE, self.recipe.schedule.patch_size + 16)
        source = self.sources[int(rng.integers(len(self.sources)))]
        size += 2 * _MARGIN
        if isinstance(source, Path):
            high_field = _crop_target_block(source, size, rng)
            weights = np.ones_like(high_field.data)
        else:
            high_field, weights = self._render_block(source, size, rng)
        probability = self.recipe.simulation.denoised_share
        if denoised := bool(probability and rng.random() < probability):
            high_field = (
                apply_long_echo_contrast(high_field, rng)
                if self.recipe.simulation.keep_contrast
                else high_field
            )
        biased = apply_bias_field(high_field, rng, rng.uniform(0, 0.12))
        if self.recipe.simulation.keep_contrast:
            high_field = biased
        else:
            biased = apply_low_field_contrast(biased, rng)
        inner = (slice(_MARGIN, -_MARGIN),) * 3
        target = high_field.crop_to(inner)
        low_field = self._simulate_input(biased, target.grid, denoised, rng).data

        scaling = self.recipe.input.scaling
        normalizer = target_normalizer = IntensityNormalizer.fit(low_field, scaling)
        if not self.recipe.simulation.keep_contrast:
            target_normalizer = IntensityNormalizer.fit(target.data, scaling)
        elif scaling == "percentile":
            # A block's robust maximum only approximates that of the whole head.
            normalizer = target_normalizer = IntensityNormalizer(
                0, normalizer.high * rng.uniform(0.85, 1.3)
            )
        channels = [normalizer.normalize(low_field), target_normalizer.normalize(target.data)]
        if self.recipe.loss.is_weighted:
            channels.append(weights[inner])
        return np.stack(channels)

    def _simulate_input(
        self, image: Volume, grid: Grid, denoised: bool, rng: np.random.Generator
    ) -> Volume:
        def acquire_aligned(acquisition: Acquisition) -> Volume:
            return simulate_acquisition(image, acquisition).apply_transform(
                np.linalg.inv(acquisition.get_pose(grid.center))
            )

        acquisition = Acquisition.draw_varied(rng)
        if denoised:
            acquisition = acquisition.with_denoising(rng)
        if rng.random() >= self.recipe.simulation.fused_share:
            return acquire_aligned(acquisition).resample_to(
                grid, self.recipe.input.interpolation, extend=True
            )
        scans = []
        for plane in rng.permutation(list(SLICE_AXIS))[: rng.choice([2, 3], p=[0.25, 0.75])]:
            # Registration between planes is never exact.
            rotation = Rotation.from_rotvec(rng.normal(0, 0.1, 3), degrees=True).as_matrix()
            error = make_centered_transform(grid.center, rotation, rng.normal(0, 0.1, 3))
            scans.append(
                acquire_aligned(acquisition.draw_repeat(rng, str(plane))).apply_transform(error)
            )
        return fuse_scans(scans, grid)

    def _render_block(
        self, source: TissueMap | ContrastSource, size: int, rng: np.random.Generator
    ) -> tuple[Volume, np.ndarray]:
        is_infant = rng.random() < 0.65
        age = 36 * rng.random() ** 2 if is_infant else rng.uniform(36, AGE_RANGE_MONTHS[1])
        max_offset_mm = np.array([42, 55, 42]) * get_relative_size(age)
        grid = Grid.from_center(rng.uniform(-max_offset_mm, max_offset_mm), (size,) * 3)
        subject = SubjectParameters.draw_varied(rng, age)
        fine_detail, loss = self.recipe.simulation.fine_detail, self.recipe.loss
        image, tissues, lesions = render_random_image(source, subject, grid, fine_detail, rng)
        weights = 1 + loss.small_lesions * lesions.data
        if loss.outside_brain < 1:
            intracranial = (
                tissues.with_data(make_tissue_indicator(INTRACRANIAL)[tissues.data])
                .apply_gaussian(1.5)
                .data
            )
            # The exponent attenuates the skull's edge, where errors are large but irrelevant.
            weights = weights * (loss.outside_brain + (1 - loss.outside_brain) * intracranial**4)
        return image, weights


def render_random_image(
    source: TissueMap | ContrastSource,
    subject: SubjectParameters,
    grid: Grid,
    fine_detail: bool,
    rng: np.random.Generator,
) -> tuple[Volume, Volume, Volume]:
    """Render `source` as `subject` on `grid`, and return the image, tissue labels and lesion mask.

    `fine_detail` adds thin sulci, vessels, small lesions and slice blur, drawn with `rng`.
    """
    if fine_detail:
        subject = replace(subject, sulcus_mm=max(rng.uniform(-0.2, 1.4), 0))
    image, tissues = (
        render_head(source, subject, grid)
        if isinstance(source, TissueMap)
        else source.render(subject, grid)
    )
    if not fine_detail:
        return image, tissues, image.with_data(np.zeros_like(image.data))
    image, lesions = add_fine_detail(image, tissues, subject, rng)
    # Many high-field T2w scans have thick slices too, so sharper targets would teach hallucination.
    slice_blur_mm = rng.uniform(0.5, 1.5) * (rng.random() < 0.4)
    return image.apply_gaussian(np.array([0, 0, slice_blur_mm])), tissues, lesions


def _crop_target_block(path: Path, size: int, rng: np.random.Generator) -> Volume:
    scan = np.load(path, mmap_mode="r")[1]
    max_starts = np.maximum(np.array(scan.shape) - size, 0)
    starts = np.rint(max_starts * rng.triangular(0, 0.5, 1, 3)).astype(int)
    data = np.array(scan[tuple(slice(start, start + size) for start in starts)], np.float32)
    return Volume(np.pad(np.maximum(data + 1, 0), [(0, size - n) for n in data.shape]), np.eye(4))
