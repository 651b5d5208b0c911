"""Images and sidecars without identifiers. Both are built anew, from an allowlist."""

import math
import re
from collections.abc import Mapping
from typing import Any

import nibabel
import numpy as np

from gambas_app.bids.importing.classification import split_words
from gambas_app.bids.sidecars import get_series_name
from gambas_app.imaging.loading import make_nifti_image
from gambas_app.imaging.volume import Volume

_NUMBER_FIELDS = (
    *("MagneticFieldStrength", "ImagingFrequency", "SeriesNumber", "EchoTime", "RepetitionTime"),
    *("InversionTime", "FlipAngle", "EchoTrainLength", "NumberOfAverages", "PixelBandwidth"),
    *("SliceThickness", "SpacingBetweenSlices", "ParallelReductionFactorInPlane"),
)
# The scanner or the converter sets these, not the operator.
_TEXT_FIELDS = (
    *("Modality", "Manufacturer", "ManufacturersModelName", "DeviceSerialNumber"),
    *("SoftwareVersions", "MRAcquisitionType", "ScanningSequence", "SequenceVariant"),
    *("PatientPosition", "ConversionSoftware", "ConversionSoftwareVersion"),
)
_PROTOCOL_WORD_PATTERN = re.compile(
    r"t[12]w?|flair|[23]d|ax(i|ial)?|tra|cor(onal)?|sag(ittal)?|iso|fast|standard|gr[ae]y|white"
    r"|graywhite|adv|rec|mprage|bravo|f?spgr|cube|space|spc|vista|[tf]se|haste|norm|nd|repeat"
)


def make_sidecar(metadata: Mapping[str, Any], patient_name: str) -> dict[str, Any]:
    """Return the fields of `metadata` that cannot identify the child called `patient_name`.

    SeriesDescription is free text, so only its protocol terms are kept.
    """
    sidecar: dict[str, Any] = {}
    for name in _TEXT_FIELDS:
        if value := metadata.get(name):
            sidecar[name] = "\\".join(map(str, value)) if isinstance(value, list) else str(value)
    for name in _NUMBER_FIELDS:
        if (number := _parse_number(metadata.get(name))) > 0:
            sidecar[name] = int(number) if number.is_integer() else number
    name_words = split_words(patient_name)
    words = filter(_PROTOCOL_WORD_PATTERN.fullmatch, split_words(get_series_name(metadata)))
    if description := " ".join(word for word in words if word not in name_words):
        sidecar["SeriesDescription"] = description
    return sidecar


def make_image(volume: Volume) -> nibabel.Nifti1Image:
    """Return `volume` under a new header, with no text or extension, as int16 if that is exact."""
    with np.errstate(invalid="ignore"):
        integers = volume.data.astype(np.int16)
    return make_nifti_image(
        volume.with_data(integers) if np.array_equal(integers, volume.data) else volume
    )


def _parse_number(value: Any) -> float:
    try:
        return number if math.isfinite(number := float(value)) else 0.0
    except (TypeError, ValueError):
        return 0.0
