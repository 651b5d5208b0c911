"""Real contrast that does not follow the labels, which a segmenter must learn to ignore."""

import numpy as np
from scipy.special import expit

from gambas_app.anatomy.tissues import BRAIN_TISSUE, DEEP_GRAY, Tissue, make_tissue_indicator
from gambas_app.imaging.separable import blur_array, draw_smooth_noise
from gambas_app.imaging.volume import Volume
from gambas_app.simulation.subject import SubjectParameters


def add_unlabeled_structures(
    image: Volume, tissues: Volume, subject: SubjectParameters, rng: np.random.Generator
) -> Volume:
    """Add tracts, gradual borders, plexus, ependyma, membranes and folia to `image`, at random.

    `tissues` holds the `Tissue` labels of `subject`. The array axes must be close to RAS, with the
    head at the centre.
    """
    signal = subject.signal
    data, labels, shape = image.data.copy(), tissues.data, image.grid.shape
    white = blur_array(labels == Tissue.WHITE, 0.6)
    x, y, _ = (
        np.float32(index - n / 2)
        for index, n in zip(np.indices(shape, sparse=True), shape, strict=True)
    )
    deep = blur_array(make_tissue_indicator(DEEP_GRAY)[labels], rng.uniform(1.5, 4))
    noise = draw_smooth_noise(rng, shape, rng.uniform(5, 10))

    def blend(weight: np.ndarray, target: np.ndarray | float) -> None:
        data[...] += weight * (target - data)

    if rng.random() < 0.6:  # the internal capsule myelinates first
        level = signal[[Tissue.PUTAMEN, Tissue.THALAMUS, Tissue.BRAINSTEM]].mean()
        blend(np.minimum(deep * rng.uniform(1.5, 4.5), 1) * white, level * rng.uniform(0.85, 1.15))
    if rng.random() < 0.6:  # so does the corpus callosum, whose fibres are dense
        midline = np.exp(-np.minimum(np.square(x / rng.uniform(6, 16)), 30))
        blend(midline * rng.random() * white, signal[Tissue.BRAINSTEM])
    if rng.random() < 0.5:  # the deep nuclei have gradual borders
        solid = make_tissue_indicator((Tissue.WHITE, Tissue.BRAINSTEM, *DEEP_GRAY))[labels]
        sigma = rng.uniform(0.8, 2)
        local_mean = blur_array(data * solid, sigma) / (blur_array(solid, sigma) + 1e-4)
        blend(np.minimum(3 * deep, 1) * solid, local_mean)
    if rng.random() < 0.7:  # the choroid plexus lies in the posterior lateral ventricles
        plexus = (labels == Tissue.LATERAL_VENTRICLE) * (y < 8) * (deep > 0.002)
        weight = plexus * expit(4 * (noise - rng.uniform(0.2, 1.5))) * rng.uniform(0.3, 1)
        blend(weight, 1.15 * signal[Tissue.CORTEX])
    if rng.random() < 0.7:  # membranes in the CSF, and folia in the cerebellum
        distance = draw_smooth_noise(rng, shape, 7) / rng.uniform(0.1, 0.35)
        sheets = np.exp(-np.minimum(np.square(distance), 30))
        blend(sheets * (labels == Tissue.CSF) * expit(3 * noise) * rng.uniform(0, 0.8), 0.0)
        blend(
            sheets * (labels == Tissue.CEREBELLAR_CORTEX) * rng.uniform(0, 0.35), signal[Tissue.CSF]
        )
    if rng.random() < 0.7:  # the folia part towards the surface, more so with age
        is_cerebellum = (labels == Tissue.CEREBELLAR_CORTEX) | (labels == Tissue.CEREBELLAR_WHITE)
        surface = blur_array(BRAIN_TISSUE[labels] == 0, 2) * is_cerebellum
        strength = rng.uniform(0, 0.8) * (1 - subject.shape.newborn_weight)
        blend(surface * expit(2 * noise) * strength, signal[Tissue.CSF])
    if rng.random() < 0.6:  # the ependyma and the tissue beneath it are bright
        lining = blur_array(labels == Tissue.LATERAL_VENTRICLE, rng.uniform(0.7, 1.6))
        blend(lining * BRAIN_TISSUE[labels] * rng.uniform(0, 1.2), signal[Tissue.LATERAL_VENTRICLE])
    return image.with_data(data)
