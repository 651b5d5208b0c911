"""Synthesis of a simulated subject's head size and T2w contrast from a real T1w brain.

Label maps lack the thin sulci, gradual borders and fine texture of real images.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
from scipy import ndimage
from scipy.spatial.transform import Rotation

from gambas_app.anatomy.growth import ADULT_MONTHS, get_typical_icv_ml
from gambas_app.anatomy.tissues import BRAIN_TISSUE, Tissue
from gambas_app.imaging.loading import load_volume
from gambas_app.imaging.separable import draw_smooth_noise
from gambas_app.imaging.volume import Grid, Volume, find_bounding_box
from gambas_app.simulation.subject import (
    SubjectParameters,
    add_lesions,
    deform_points,
    draw_lesions,
    find_enclosing_box,
)

_SPACING_MM = 0.75
_SOURCE_BLUR_MM = 0.3
# T1w signal as a fraction of white matter's.
_FLUID_LEVEL, _GRAY_LEVEL = 0.35, 0.7
_BACKGROUND_LEVEL = -1.0


@dataclass(frozen=True, eq=False)
class ContrastSource:
    """A T1w image with grey matter at `_GRAY_LEVEL`, centred on the world's origin."""

    levels: Volume

    @classmethod
    def load(cls, path: Path) -> Self:
        """Load `path`, an adult's bias-corrected T1w image that is zero outside the brain."""
        image = load_volume(path).reorient()
        image = image.crop_to(find_bounding_box(image.data > 0, 10))
        white = np.percentile(image.data[image.data > 0], 88)
        gray = np.percentile(image.data[image.data > 0.45 * white], 27)
        # Without the lower clamp, the edge of a mask would ring when it is resampled.
        input_levels, output_levels = (
            [0.4 * gray, gray, white, 2 * white],
            [0.4 * _GRAY_LEVEL, _GRAY_LEVEL, 1, 2],
        )
        image = image.with_data(np.interp(image.data, input_levels, output_levels))
        image = image.apply_antialiasing(_SPACING_MM).resample_to(
            image.grid.with_spacing(_SPACING_MM), "cubic", extend=True
        )
        # Surround the brain with a thin layer of CSF, which also fills the cisterns.
        brain_mask = image.with_data(image.data > 0.5)
        csf_layer, cisterns = (
            brain_mask.apply_gaussian(2.5).data > 0.22,
            brain_mask.apply_gaussian(8.0).data > 0.4,
        )
        intracranial_mask = ndimage.binary_fill_holes(csf_layer | cisterns)
        affine = image.affine.copy()
        affine[:3, 3] -= image.grid.to_world(np.argwhere(intracranial_mask).mean(0))
        return cls(
            Volume(np.where(intracranial_mask, image.data, np.float32(_BACKGROUND_LEVEL)), affine)
        )

    def render(self, subject: SubjectParameters, grid: Grid) -> tuple[Volume, Volume]:
        """Render the T2w image and approximate `Tissue` labels of `subject` on `grid`."""
        rng = np.random.default_rng(subject.seed)
        scale = (subject.volume_ml / get_typical_icv_ml(ADULT_MONTHS)) ** (1 / 3)
        rotation = Rotation.from_rotvec(rng.normal(0, 15, 3), degrees=True).as_matrix()
        points = deform_points(grid.get_points() / (scale * subject.proportions) @ rotation, rng)
        cropped = self.levels.crop_to(find_enclosing_box(self.levels.grid, points))
        # Varying the intensity levels changes the width of sulci and the sharpness of their edges.
        gray_level = _GRAY_LEVEL + rng.uniform(-0.08, 0.05)
        fluid_level = rng.uniform(_FLUID_LEVEL, gray_level - 0.14)
        fluid, gray, white = subject.signal[[Tissue.CSF, Tissue.CORTEX, Tissue.WHITE]]
        levels = [_BACKGROUND_LEVEL, 0, fluid_level, gray_level, 1, 2 - gray_level]
        signal = np.interp(
            cropped.data, levels, [0, fluid, fluid, gray, white, max(2 * white - gray, 0)]
        )
        sigma_mm = np.sqrt(max((subject.blur_sigma_mm / scale) ** 2 - _SOURCE_BLUR_MM**2, 0))
        data = cropped.with_data(signal).apply_gaussian(sigma_mm).sample_at(points)
        # CSF and myelination both vary spatially.
        fields = [draw_smooth_noise(rng, grid.shape, feature_size) for feature_size in (5.0, 18.0)]
        data *= np.exp(subject.texture[1] * fields[0] + subject.texture[2] * fields[1])
        thresholds = [0, (fluid_level + gray_level) / 2, (gray_level + 1) / 2]
        tissue_classes = np.array(
            [Tissue.BACKGROUND, Tissue.CSF, Tissue.CORTEX, Tissue.WHITE], np.uint8
        )
        tissues = tissue_classes[np.digitize(cropped.sample_at(points, "nearest"), thresholds)]
        image, brain_mask = Volume(data, grid.affine), BRAIN_TISSUE[tissues]
        lesions = draw_lesions(grid, brain_mask, subject.lesions // 2, rng)
        add_lesions(image, brain_mask, lesions, subject.signal[Tissue.LATERAL_VENTRICLE], fields[0])
        return image, image.with_data(tissues)
