"""Random changes that make an elderly label map's cerebral and cerebellar cortex younger."""

import numpy as np

from gambas_app.anatomy.growth import ELDERLY_MONTHS, YOUNGEST_MONTHS, interpolate_by_age
from gambas_app.anatomy.tissues import BRAIN_TISSUE, Tissue
from gambas_app.imaging.separable import blur_array, draw_smooth_noise
from gambas_app.imaging.volume import find_bounding_box

_WIDE_SULCI_PROBABILITY = 0.15
# The label maps are of elderly people, who have as much cortex as white matter. Young adults have
# about 1.3 times as much, which a threshold of 0.27 gives by moving the white surface 0.3 mm.
_WHITE_THRESHOLD_BY_MONTHS = {6: 0.0, 24: 0.1, 60: 0.27, 360: 0.27, ELDERLY_MONTHS: 0.05}
# In real young adults, little CSF parts the cerebellum from the tentorium and the skull. Infants'
# CSF is already narrowed by `HeadShape`.
_CEREBELLAR_DILATION_BY_MONTHS = {0: 0.0, 24: 0.25, 60: 0.4, 360: 0.4, ELDERLY_MONTHS: 0.2}


def vary_cortex(tissues: np.ndarray, age_months: float, rng: np.random.Generator) -> np.ndarray:
    """Return `tissues`, a 1 mm array of `Tissue` values, with both cortical surfaces moved.

    A negative `age_months` also turns buried cortex into white matter, which removes minor folds.
    """
    result = tissues.copy()
    if not (tissues == Tissue.CORTEX).any():
        return result
    labels = result[find_bounding_box(tissues == Tissue.CORTEX, 4)]
    cortex, white = labels == Tissue.CORTEX, labels == Tissue.WHITE
    noise = draw_smooth_noise(rng, labels.shape, 14)
    threshold = rng.normal(interpolate_by_age(_WHITE_THRESHOLD_BY_MONTHS, age_months), 0.14)
    is_white = blur_array(white - cortex.astype(np.float32), 0.9) + 0.08 * noise > threshold
    interior = (cortex | white) & (blur_array(cortex | white, 0.9) > 0.8)
    if (unfolding := age_months / YOUNGEST_MONTHS) > 0:
        is_buried = blur_array(BRAIN_TISSUE[labels], 1.8) > 0.9
        is_white |= is_buried & (noise > 2 - 4 * unfolding)
    labels[interior] = np.where(is_white[interior], Tissue.WHITE, Tissue.CORTEX)
    if rng.random() < _WIDE_SULCI_PROBABILITY:
        is_near_csf = blur_array(labels == Tissue.CSF, 0.9) > rng.uniform(0.3, 0.5)
        labels[(labels == Tissue.CORTEX) & is_near_csf] = Tissue.CSF
    return result


def dilate_cerebellum(
    tissues: np.ndarray, age_months: float, rng: np.random.Generator
) -> np.ndarray:
    """Return `tissues`, a 1 mm array of `Tissue` values, with up to 2 mm of CSF as cerebellum."""
    dilation = rng.uniform(0, interpolate_by_age(_CEREBELLAR_DILATION_BY_MONTHS, age_months))
    if not dilation:
        return tissues
    is_near = blur_array(tissues == Tissue.CEREBELLAR_CORTEX, 1.5) > 0.5 - dilation
    return np.where(is_near & (tissues == Tissue.CSF), np.uint8(Tissue.CEREBELLAR_CORTEX), tissues)
