"""Anatomical detail that label maps lack, which a model would otherwise remove as noise."""

import numpy as np

from gambas_app.anatomy.tissues import BRAIN_TISSUE, FLUIDS, Tissue, make_tissue_indicator
from gambas_app.imaging.separable import blur_array, draw_smooth_noise
from gambas_app.imaging.volume import Volume
from gambas_app.simulation.subject import (
    Lesion,
    SubjectParameters,
    add_lesions,
    draw_mask_points,
)

_NOISE_GRADIENT_SD = 1.18  # the SD of `draw_smooth_noise`'s gradient, times its scale
_FULL_LESION_CHANGE = 0.2  # relative signal change at which a voxel's lesion weight reaches 1


def add_texture(
    image: Volume, tissues: Volume, subject: SubjectParameters, rng: np.random.Generator
) -> Volume:
    """Add myelin variation, texture and vessels to the `image` of `subject`.

    `tissues` holds its `Tissue` labels. Sizes are in voxels, which must be about 1 mm.
    """
    shape, fluid_signal = image.grid.shape, subject.signal[Tissue.LATERAL_VENTRICLE]
    white_matter = blur_array(tissues.data == Tissue.WHITE, 0.9)
    myelin = rng.uniform(0, 0.12) * draw_smooth_noise(rng, shape, rng.uniform(10, 35))
    myelin += rng.normal(0, 0.15) * (blur_array(white_matter, 2.5) - 0.6)
    modulation = np.exp(0.5 * draw_smooth_noise(rng, shape, 15))
    texture = draw_smooth_noise(rng, shape, rng.uniform(1.5, 4))
    data = image.data * np.exp(myelin * white_matter + rng.uniform(0, 0.045) * modulation * texture)

    # A more blurred image represents a group average, without vessels.
    if subject.blur_sigma_mm < 0.6:
        vessels = _draw_vessel_mask(shape, rng) * np.minimum(modulation, 1)
        fluid = blur_array(make_tissue_indicator(FLUIDS)[tissues.data], 0.7)
        data *= 1 - rng.uniform(0, 0.9) * vessels * fluid  # flowing blood is dark
        data += rng.uniform(0, 0.6) ** 2 * vessels * white_matter * (fluid_signal - data)
    return image.with_data(data.astype(np.float32))


def add_fine_detail(
    image: Volume, tissues: Volume, subject: SubjectParameters, rng: np.random.Generator
) -> tuple[Volume, Volume]:
    """Apply `add_texture` to the 1 mm `image` of `subject`, and add many small lesions.

    `tissues` holds its `Tissue` labels. Return the new image and a lesion weight map from 0 to 1.
    """
    shape, fluid_signal = image.grid.shape, subject.signal[Tissue.LATERAL_VENTRICLE]
    image, brain_mask = add_texture(image, tissues, subject, rng), BRAIN_TISSUE[tissues.data]
    data, white_matter = image.data.copy(), blur_array(tissues.data == Tissue.WHITE, 0.9)
    lesions = []  # far more than in real brains, because a model attenuates rare features
    for mask, lesions_per_ml in ((white_matter > 0.8, 1.0), (brain_mask > 0, 0.2)):
        lesion_count = round(rng.uniform(0.8, 1.6) * lesions_per_ml * mask.sum() / 1000)
        centers = draw_mask_points(image.grid, mask, lesion_count, 2, rng)
        lesions += [Lesion.draw_small(rng, center) for center in centers]
    add_lesions(image, brain_mask, lesions, fluid_signal, draw_smooth_noise(rng, shape, 4))
    relative_change = np.abs(image.data - data) / (data + 1e-6)
    return image, image.with_data(
        np.minimum(relative_change / _FULL_LESION_CHANGE, 1).astype(np.float32)
    )


def _draw_vessel_mask(shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
    """Draw a soft mask that is 1 along the curves where two random fields are both zero."""
    scale, radius = rng.uniform(5, 12), rng.uniform(0.6, 1.2)
    squared_norm = (
        draw_smooth_noise(rng, shape, scale) ** 2 + draw_smooth_noise(rng, shape, scale) ** 2
    )
    return np.exp(-np.minimum(squared_norm * (scale / _NOISE_GRADIENT_SD / radius) ** 2, 30))
