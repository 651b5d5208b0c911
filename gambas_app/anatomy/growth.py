"""Head size, proportions and T2w contrast by age from term. They are typical, not normative."""

from collections.abc import Mapping

import numpy as np

from gambas_app.anatomy.tissues import FLUIDS, Tissue, make_tissue_vector
from gambas_app.imaging.qc_thresholds import MAX_HEAD_SIZE_RATIO, MIN_HEAD_SIZE_RATIO

YOUNGEST_MONTHS = -2.0  # about 32 postmenstrual weeks
ADULT_MONTHS = 216.0
ELDERLY_MONTHS = 840.0  # the atlas and its label maps
_ICV_ML_BY_MONTHS = {
    YOUNGEST_MONTHS: 250, -1: 345, 0: 440, 1: 540, 3: 700, 6: 860, 12: 1040, 24: 1190, 36: 1260,
    60: 1340, ADULT_MONTHS: 1480,
}  # fmt: skip

# Three changes turn an elderly head into a younger one. Each is the logarithm of the factor by
# which it shrinks each tissue, and has a weight that depends on age.
_THINNING = make_tissue_vector(
    {
        Tissue.CSF: 0.95,
        Tissue.LATERAL_VENTRICLE: 1.35,
        Tissue.THIRD_VENTRICLE: 1.0,
        Tissue.FOURTH_VENTRICLE: 0.3,
        Tissue.BONE: 0.8,
        Tissue.MARROW: 1.2,
        Tissue.SOFT_TISSUE: 0.35,
        Tissue.MUCOSA: 0.5,
    }
)
_THINNING_BY_MONTHS = {0: 1.0, 36: 0.9, ADULT_MONTHS: 0.45, ELDERLY_MONTHS: 0.0}
# At term, the fractions of the dHCP template. The cerebellum then doubles in three months (Holland
# et al., 2014), and has an adult's fraction by one year (Knickmeyer et al., 2008).
_IMMATURITY = make_tissue_vector(
    {
        **dict.fromkeys((Tissue.CEREBELLAR_WHITE, Tissue.CEREBELLAR_CORTEX), 0.76),
        **dict.fromkeys((Tissue.CAUDATE, Tissue.PUTAMEN, Tissue.PALLIDUM), -0.2),
        Tissue.THALAMUS: -0.52,
    }
)
_IMMATURITY_BY_MONTHS = {YOUNGEST_MONTHS: 1.55, 0: 1.0, 3: 0.5, 6: 0.25, 12: 0.08, 24: 0.0}
# The cortex doubles in the first year, while white matter grows into adolescence.
_WHITE_MATTER_LAG = make_tissue_vector(
    {
        **dict.fromkeys((Tissue.WHITE, Tissue.BRAINSTEM, Tissue.CEREBELLAR_WHITE), 0.3),
        Tissue.CORTEX: -0.45,
        Tissue.CSF: 0.15,
        Tissue.LATERAL_VENTRICLE: 0.2,
    }
)
_WHITE_MATTER_LAG_BY_MONTHS = {
    0: 0.0,
    3: 0.5,
    6: 0.85,
    12: 1.0,
    24: 0.85,
    60: 0.55,
    ADULT_MONTHS: 0,
}

# T2w signal relative to CSF. White matter starts brighter than cortex and darkens as it myelinates.
_CONTRAST_MONTHS = (YOUNGEST_MONTHS, 0, 3, 6, 9, 12, 24, ADULT_MONTHS)
_WHITE_MATTER_SIGNAL = (0.7, 0.64, 0.56, 0.47, 0.41, 0.36, 0.30, 0.25)
_GRAY_MATTER_SIGNAL = (0.43, 0.43, 0.43, 0.43, 0.43, 0.43, 0.42, 0.38)
_EARLY_WHITE_MATTER_SIGNAL = (0.47, 0.44, 0.39, 0.35, 0.33, 0.31, 0.28, 0.26)  # myelinated first


def get_typical_icv_ml(age_months: float) -> float:
    """Return the typical intracranial volume (ICV) at `age_months`, in ml."""
    return interpolate_by_age(_ICV_ML_BY_MONTHS, age_months)


def check_head_size(volume_ml: float, age_months: float | None) -> dict[str, str]:
    """Return the `head-size` flag if the intracranial `volume_ml` is atypical at `age_months`.

    If `age_months` is None, the accepted range extends from newborn to adult.
    """
    min_months, max_months = (0, ADULT_MONTHS) if age_months is None else (age_months, age_months)
    min_ml = MIN_HEAD_SIZE_RATIO * get_typical_icv_ml(min_months)
    max_ml = MAX_HEAD_SIZE_RATIO * get_typical_icv_ml(max_months)
    if min_ml <= volume_ml <= max_ml:
        return {}
    return {
        "head-size": f"The intracranial volume is about {volume_ml:.0f} ml, outside the expected "
        f"{min_ml:.0f} to {max_ml:.0f} ml. Check the age and the voxel sizes."
    }


def get_relative_size(age_months: float) -> float:
    """Return the typical head length at `age_months`, as a fraction of an adult's."""
    return (get_typical_icv_ml(age_months) / get_typical_icv_ml(ADULT_MONTHS)) ** (1 / 3)


def estimate_age_months(volume_ml: float) -> float:
    """Return the age at which the typical intracranial volume equals `volume_ml`."""
    return float(np.interp(volume_ml, list(_ICV_ML_BY_MONTHS.values()), list(_ICV_ML_BY_MONTHS)))


def get_log_shrinkage(age_months: float, extra_thinning: float = 0.0) -> np.ndarray:
    """Return the logarithm of the factor by which each `Tissue` shrinks from the elderly head.

    `extra_thinning` narrows the CSF spaces and the skull further; a newborn's thinning is 1.
    """
    thinning = max(interpolate_by_age(_THINNING_BY_MONTHS, age_months) + extra_thinning, 0)
    return (
        thinning * _THINNING
        + interpolate_by_age(_IMMATURITY_BY_MONTHS, age_months) * _IMMATURITY
        + interpolate_by_age(_WHITE_MATTER_LAG_BY_MONTHS, age_months) * _WHITE_MATTER_LAG
    )


def get_newborn_weight(age_months: float) -> float:
    """Return the weight of the newborn's shape and signal pattern: 1 at term, and 0 at two years."""
    return min(interpolate_by_age(_IMMATURITY_BY_MONTHS, age_months), 1.0)


def get_t2w_intensities(age_months: float) -> np.ndarray:
    """Return the T2w signal of each `Tissue` at `age_months`, relative to CSF."""
    white, gray, early_white = (
        float(np.interp(age_months, _CONTRAST_MONTHS, curve))
        for curve in (_WHITE_MATTER_SIGNAL, _GRAY_MATTER_SIGNAL, _EARLY_WHITE_MATTER_SIGNAL)
    )
    return make_tissue_vector(
        {
            **dict.fromkeys(FLUIDS, 1.0),
            Tissue.WHITE: white,
            Tissue.CORTEX: gray,
            Tissue.CEREBELLAR_WHITE: (white + early_white) / 2,
            Tissue.CEREBELLAR_CORTEX: gray,
            Tissue.BRAINSTEM: early_white,
            Tissue.THALAMUS: (gray + early_white) / 2,
            Tissue.CAUDATE: gray,
            Tissue.PUTAMEN: 0.7 * gray + 0.3 * early_white,
            Tissue.PALLIDUM: (white + early_white) / 2,
            Tissue.HIPPOCAMPUS: 1.05 * gray,
            Tissue.AMYGDALA: 1.05 * gray,
            Tissue.ACCUMBENS: gray,
            Tissue.VENTRAL_DC: early_white,
            Tissue.EYE: 0.95,
            Tissue.SOFT_TISSUE: 0.2,
            Tissue.MUCOSA: 0.3,
            Tissue.SKIN: 0.32,
            Tissue.BONE: 0.04,
            Tissue.MARROW: 0.15,
            Tissue.SPINAL_CORD: early_white,
            Tissue.VESSEL: 0.08,
        }
    )


def interpolate_by_age(values_by_months: Mapping[float, float], age_months: float) -> float:
    """Interpolate `values_by_months` linearly at `age_months`, holding its first and last values."""
    return float(np.interp(age_months, list(values_by_months), list(values_by_months.values())))
