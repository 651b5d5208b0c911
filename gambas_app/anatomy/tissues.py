"""The tissue classes of the atlas and the simulator, with left and right merged."""

from collections.abc import Iterable
from enum import IntEnum

import numpy as np


class Tissue(IntEnum):
    """A tissue class. The values are stored in the atlas file, and index tissue vectors."""

    BACKGROUND = 0
    WHITE = 1
    CORTEX = 2
    LATERAL_VENTRICLE = 3
    THIRD_VENTRICLE = 4
    FOURTH_VENTRICLE = 5
    CSF = 6
    CEREBELLAR_WHITE = 7
    CEREBELLAR_CORTEX = 8
    BRAINSTEM = 9
    THALAMUS = 10
    CAUDATE = 11
    PUTAMEN = 12
    PALLIDUM = 13
    HIPPOCAMPUS = 14
    AMYGDALA = 15
    ACCUMBENS = 16
    VENTRAL_DC = 17
    EYE = 18
    SOFT_TISSUE = 19
    MUCOSA = 20
    SKIN = 21
    BONE = 22
    MARROW = 23
    SPINAL_CORD = 24
    VESSEL = 25


INTRACRANIAL = tuple(Tissue(value) for value in range(Tissue.WHITE, Tissue.EYE))
VENTRICLES = (Tissue.LATERAL_VENTRICLE, Tissue.THIRD_VENTRICLE, Tissue.FOURTH_VENTRICLE)
FLUIDS = (*VENTRICLES, Tissue.CSF)
DEEP_GRAY = (
    Tissue.THALAMUS,
    Tissue.CAUDATE,
    Tissue.PUTAMEN,
    Tissue.PALLIDUM,
    Tissue.ACCUMBENS,
    Tissue.VENTRAL_DC,
)

# FreeSurfer labels, as (left, right), or one label for a midline structure.
FREESURFER = {
    Tissue.WHITE: (2, 41),
    Tissue.CORTEX: (3, 42),
    Tissue.LATERAL_VENTRICLE: (4, 43),
    Tissue.THIRD_VENTRICLE: (14,),
    Tissue.FOURTH_VENTRICLE: (15,),
    Tissue.CSF: (24,),
    Tissue.CEREBELLAR_WHITE: (7, 46),
    Tissue.CEREBELLAR_CORTEX: (8, 47),
    Tissue.BRAINSTEM: (16,),
    Tissue.THALAMUS: (10, 49),
    Tissue.CAUDATE: (11, 50),
    Tissue.PUTAMEN: (12, 51),
    Tissue.PALLIDUM: (13, 52),
    Tissue.HIPPOCAMPUS: (17, 53),
    Tissue.AMYGDALA: (18, 54),
    Tissue.ACCUMBENS: (26, 58),
    Tissue.VENTRAL_DC: (28, 60),
}

# The other labels in SynthSeg's whole-head training maps, assigned by their appearance.
_OTHER_LABELS = {
    Tissue.WHITE: (25, 57),
    Tissue.LATERAL_VENTRICLE: (5, 44, 31, 63, 72, 136, 137, 163, 164),
    Tissue.CSF: (30, 62),
    Tissue.EYE: (506,),
    Tissue.SOFT_TISSUE: (85, 507, 508, 530),
    Tissue.MUCOSA: (509,),
    Tissue.SKIN: (511,),
    Tissue.BONE: (515,),
    Tissue.MARROW: (516,),
    Tissue.SPINAL_CORD: (512,),
    Tissue.VESSEL: (502, 514),
}
RIGHT_LABELS = (
    *(labels[1] for labels in FREESURFER.values() if len(labels) == 2),
    44,
    57,
    63,
    163,
    164,
)
BILATERAL = tuple(tissue for tissue, labels in FREESURFER.items() if len(labels) == 2)


def convert_labels_to_tissues(labels: np.ndarray) -> np.ndarray:
    """Convert FreeSurfer `labels` to `Tissue` values. Unknown labels become background."""
    lookup_table = np.zeros(max(int(labels.max()) + 1, 1000), np.uint8)
    for tissue, tissue_labels in (*FREESURFER.items(), *_OTHER_LABELS.items()):
        lookup_table[list(tissue_labels)] = tissue
    return lookup_table[np.rint(labels).astype(np.int32)]


def make_tissue_vector(values: dict[Tissue, float]) -> np.ndarray:
    """Return a vector indexed by `Tissue`, with the entries of `values` and zero elsewhere."""
    return np.array([values.get(tissue, 0.0) for tissue in Tissue], np.float32)


def make_tissue_indicator(tissues: Iterable[Tissue]) -> np.ndarray:
    """Return a vector indexed by `Tissue`, with one for `tissues` and zero elsewhere."""
    return make_tissue_vector(dict.fromkeys(tissues, 1.0))


BRAIN_TISSUE = make_tissue_indicator(set(INTRACRANIAL) - set(FLUIDS))
