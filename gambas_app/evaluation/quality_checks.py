"""A scan's quality measures beside their thresholds, for the reports."""

import math
from typing import NamedTuple

from gambas_app.bids.results import HIGH_FIELD, ScanResult
from gambas_app.imaging import qc_thresholds


class QualityCheck(NamedTuple):
    """One measure. `threshold` is None if it has none, and `value` if it was not measured."""

    title: str
    value: float | None
    threshold: float | None = None
    is_minimum: bool = False

    @property
    def severity(self) -> float:
        """The ratio of `value` to `threshold`, or its inverse, such that over 1 fails."""
        if self.value is None or self.threshold is None:
            return 0.0
        if self.is_minimum:
            return self.threshold / self.value if self.value > 0 else math.inf
        return self.value / self.threshold

    @property
    def has_failed(self) -> bool:
        """Whether `value` is beyond `threshold`."""
        return self.severity > 1

    def describe_threshold(self) -> str:
        """Return text such as "at least 0.4"."""
        bound = "at least" if self.is_minimum else "at most"
        return "no threshold" if self.threshold is None else f"{bound} {self.threshold}"


def list_quality_checks(result: ScanResult) -> list[QualityCheck]:
    """Return the measures of the low-field scan of `result`, with the thresholds that applied."""
    quality = result.quality
    min_sharpness = (
        qc_thresholds.MIN_SHARPNESS_WITH_LARGE_VENTRICLES
        if result.provenance.get("has_large_ventricles")
        else qc_thresholds.MIN_SHARPNESS
    )
    return [
        QualityCheck("Sharpness", quality.get("sharpness"), min_sharpness, is_minimum=True),
        QualityCheck("Ghosting", quality.get("ghosting"), qc_thresholds.MAX_GHOSTING),
        QualityCheck("Largest mismatch", quality.get("mismatch"), qc_thresholds.MAX_MISMATCH),
        QualityCheck(
            "Template fit",
            quality.get("template_fit"),
            qc_thresholds.MIN_TEMPLATE_FIT,
            is_minimum=True,
        ),
        QualityCheck("Noise", quality.get("noise")),
    ]


def describe_pair_check(result: ScanResult) -> QualityCheck:
    """Return the fit of the reference scan. One that fits as well mirrored must be conclusive."""
    value, threshold = result.quality.get("pair_fit"), qc_thresholds.MIN_PAIR_FIT
    if f"{HIGH_FIELD}-misaligned" in result.flags and (value or 0) >= threshold:
        threshold = qc_thresholds.CONCLUSIVE_PAIR_FIT
    return QualityCheck("Pair fit", value, threshold, is_minimum=True)
