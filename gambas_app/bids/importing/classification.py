"""A series' contrast, or the reason to skip it, from its header."""

import re
from collections.abc import Mapping
from typing import Any

from gambas_app.bids.importing.series import Series
from gambas_app.bids.index import Contrast
from gambas_app.bids.sidecars import get_series_name

_MIN_SLICE_COUNT = 5
# Patterns of whole words in the series' name or ImageType.
_SKIPPED_KINDS = {
    "a localiser": r"locali[sz]er|loc|\w*scout|survey|(3|tri) ?(plane|pl)",
    "a calibration": r"calib\w*|cal|pre ?scan|shim\w*|field ?map\w*|b[01] ?map",
    "a diffusion scan": r"dwi|dti|diff(usion)?|adc|trace\w*",
    "a quantitative map": r"map(ping)?|calipr",
    "a functional or perfusion scan": r"bold|f ?mri|p?c?asl|perfusion",
    "another contrast": r"t2 ?star|swi|stir|fisp|psif|ciss|fiesta|tof|mra|mrv",
}
_DERIVED_TYPES = {"REFORMATTED", "MPR", "MIP", "PROJECTION IMAGE", "SCREEN SAVE"}
_NON_MAGNITUDE_TYPES = {"P", "PHASE", "REAL", "IMAGINARY"}
_NAME_PATTERNS: dict[Contrast, str] = {
    "T1w": r"(?<![a-z])t1(?!\d)|mp ?rage|bravo|spgr",
    "T2w": r"(?<![a-z])t2(?!\d)",
    "FLAIR": r"flair|dark ?fluid|fluid attenuated",
}
_MIN_T2_ECHO_SECONDS = 0.04
_MIN_T2_REPETITION_SECONDS = 1.0
_MIN_FLAIR_INVERSION_SECONDS = 1.0  # about 1.4 s at 64 mT, and 1.8 to 2.5 s at 3 T


def split_words(text: str) -> list[str]:
    """Return the lower-case words of `text`, which may be in snake case or camel case."""
    text = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", text).lower().replace("t2*", "t2star ")
    return re.findall(r"[^\W_]+", text)


def find_skip_reason(series: Series) -> str | None:
    """Return why `series` is not an anatomical scan, if that shows before conversion."""
    header, image_types = series.header, _get_values(series.header, "ImageType")
    if not header:
        return "It has no JSON sidecar, so its contrast and field strength are unknown."
    if (modality := series.get_text("Modality")) not in ("MR", ""):
        return f"Its modality is {modality}, not MR."
    if series.is_dicom and "Rows" not in header:
        return "It holds no image."
    text = " ".join(split_words(" ".join([get_series_name(header), *sorted(image_types)])))
    for kind, pattern in _SKIPPED_KINDS.items():
        if match := re.search(rf"\b({pattern})\b", text):
            return f"It is {kind} ('{match[0]}' in its name or ImageType)."
    if image_types & _DERIVED_TYPES or image_types >= {"DERIVED", "SECONDARY"}:
        return "Its ImageType says that it is derived from another series."
    is_single_frame = series.is_dicom and series.get_text("NumberOfFrames") in ("", "1")
    if is_single_frame and len(series.files) < _MIN_SLICE_COUNT:
        return f"It has {len(series.files)} slices, so it is a localiser or is incomplete."
    return None


def classify_contrast(sidecar: Mapping[str, Any]) -> Contrast | None:
    """Return the contrast of the image with the dcm2niix `sidecar`, or None if it is another.

    The timings decide, unless the name or ImageType contradicts them. Without them, those do.
    """
    image_types = _get_values(sidecar, "ImageType")
    sequences = _get_values(sidecar, "ScanningSequence")
    if image_types & _NON_MAGNITUDE_TYPES or "EP" in sequences:
        return None
    text = " ".join(split_words(" ".join([get_series_name(sidecar), *sorted(image_types)])))
    named = {contrast for contrast, pattern in _NAME_PATTERNS.items() if re.search(pattern, text)}
    echo, repetition, inversion = (
        value if isinstance(value := sidecar.get(name), int | float) else 0
        for name in ("EchoTime", "RepetitionTime", "InversionTime")
    )
    if not echo:
        if "FLAIR" in named:
            return "T1w" if "T1w" in named else "FLAIR"
        return named.pop() if len(named) == 1 else None
    if echo < _MIN_T2_ECHO_SECONDS:
        return "T1w" if "T1w" in named or (inversion and not named) else None
    if named == {"T1w"}:
        return None
    if "FLAIR" in named or inversion >= _MIN_FLAIR_INVERSION_SECONDS:
        return "FLAIR"
    if inversion or ("GR" in sequences and "SE" not in sequences):
        return None
    return "T2w" if named or repetition >= _MIN_T2_REPETITION_SECONDS else None


def _get_values(header: Mapping[str, Any], name: str) -> set[str]:
    """Return the values of the field `name`, which is a list or is separated by backslashes."""
    value = header.get(name) or []
    values = value if isinstance(value, list) else str(value).split("\\")
    return {str(each).upper() for each in values}
