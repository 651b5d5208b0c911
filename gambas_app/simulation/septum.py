"""The septum pellucidum and its cavum, where label maps often let the ventricles touch."""

import numpy as np

from gambas_app.anatomy.tissues import Tissue
from gambas_app.imaging.separable import blur_array
from gambas_app.imaging.volume import Volume, find_bounding_box
from gambas_app.simulation.subject import SubjectParameters

# Nearly every newborn has a cavum, and about one adult in ten.
_ADULT_CAVUM_PROBABILITY, _NEWBORN_CAVUM_PROBABILITY = 0.1, 0.7
_SIGMA_VOXELS = 3.0
_MIN_VENTRICLE_FRACTION = 0.04  # of each side, under the Gaussian of `_SIGMA_VOXELS`


def add_septum(
    image: Volume,
    tissues: Volume,
    is_right: np.ndarray,
    subject: SubjectParameters,
    rng: np.random.Generator,
) -> tuple[Volume, Volume]:
    """Return `image` and its `tissues` with white matter, and perhaps CSF, between the ventricles.

    `is_right` is the mask of the right hemisphere.
    """
    is_ventricle = tissues.data == Tissue.LATERAL_VENTRICLE
    if not is_ventricle.any():
        return image, tissues
    box = find_bounding_box(is_ventricle, 4)
    data, labels = image.data.copy(), tissues.data.copy()
    is_ventricle, is_right = is_ventricle[box], is_right[box]
    left, right = (blur_array(is_ventricle & side, _SIGMA_VOXELS) for side in (~is_right, is_right))
    is_between = np.minimum(left, right) > _MIN_VENTRICLE_FRACTION
    # Near the plane between the ventricles, this ratio rises by 0.8 for each sigma.
    distance = np.abs(right - left) / (right + left + 1e-6) * _SIGMA_VOXELS / 0.8

    def fill_layer(tissue: Tissue, mask: np.ndarray) -> None:
        labels[box][mask] = tissue
        data[box] += blur_array(mask, 0.4) * (subject.signal[tissue] - data[box])

    cavum_probability = np.interp(
        subject.shape.newborn_weight, (0, 1), (_ADULT_CAVUM_PROBABILITY, _NEWBORN_CAVUM_PROBABILITY)
    )
    cavum_radius = rng.uniform(0.8, 2) * (rng.random() < cavum_probability)
    is_septum = is_ventricle & is_between & (distance < cavum_radius + rng.uniform(0.5, 1.1))
    fill_layer(Tissue.WHITE, is_septum)
    is_enclosed = np.minimum(left, right) > 2 * _MIN_VENTRICLE_FRACTION
    fill_layer(Tissue.CSF, (labels[box] == Tissue.WHITE) & is_enclosed & (distance < cavum_radius))
    return image.with_data(data), tissues.with_data(labels)
