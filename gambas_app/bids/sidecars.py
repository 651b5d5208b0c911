"""A scan's JSON sidecars: inheritance, fields keyed by DICOM tag, and the field strength."""

import re
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any, Literal

from gambas_app.bids.annex import check_retrieved
from gambas_app.errors import DataError
from gambas_app.files import read_json

FieldClass = Literal["low", "middle", "high"]

_MHZ_PER_TESLA = 42.58
_MAX_LOW_FIELD_TESLA = 0.3
_MIN_HIGH_FIELD_TESLA = 1.0
_DICOM_TAGS = {
    "AcquisitionDate": "00080022",
    "AcquisitionDateTime": "0008002a",
    "DeviceSerialNumber": "00181000",
    "ImagingFrequency": "00180084",
    "MagneticFieldStrength": "00180087",
    "ManufacturersModelName": "00081090",
    "PatientAge": "00101010",
    "PatientBirthDate": "00100030",
    "PatientSex": "00100040",
    "ProtocolName": "00181030",
    "SeriesDescription": "0008103e",
    "SoftwareVersions": "00181020",
}


def read_sidecar(path: Path) -> dict[str, Any]:
    """Return the JSON object in the dataset's file `path`, or raise `DataError`."""
    check_retrieved(path)
    return read_json(path)


def read_inherited_metadata(root: Path, path: Path, entities: dict[str, Any]) -> dict[str, Any]:
    """Merge, from `root` down, the sidecars whose names are a subset of the image's at `path`.

    Raise `DataError` if one contradicts `entities`, those of the image's file name.
    """
    name_parts = path.name.split(".")[0].split("_")
    metadata: dict[str, Any] = {}
    for directory in reversed(path.parents[: len(path.parts) - len(root.parts)]):
        sidecars = (
            _list_root_sidecars(directory, directory.stat().st_mtime_ns)
            if directory == root
            else _list_sidecars(directory)
        )
        for sidecar in sidecars:
            if set(sidecar.stem.split("_")) <= set(name_parts):
                content = read_sidecar(sidecar)
                _validate_entities(sidecar, content, entities)
                metadata |= content
    return metadata


def find_field(metadata: Mapping[str, Any], name: str) -> str | None:
    """Return the field `name` of `metadata` as text, or None if it is absent or empty.

    Its key may be `name` in any case and spacing, or its DICOM tag, such as "(0018, 0087)".
    """
    spellings = (_normalize_key(name), _DICOM_TAGS.get(name))
    for key in (name, *(key for key in metadata if _normalize_key(key) in spellings)):
        value = metadata.get(key)
        if isinstance(value, dict):  # the DICOM JSON model: {"vr": "DS", "Value": [0.064]}
            value = value.get("Value")
        if isinstance(value, list):
            value = next(iter(value), None)
        if value is not None and (text := str(value).strip()):
            return text
    return None


def get_series_name(metadata: Mapping[str, Any]) -> str:
    """Return the SeriesDescription in `metadata`, or else its ProtocolName."""
    return find_field(metadata, "SeriesDescription") or find_field(metadata, "ProtocolName") or ""


def is_fast_name(name: str) -> bool:
    """Return whether the series name or label `name` is that of a Fast protocol."""
    return bool(re.search("(?<!bel)fast", name.lower()))  # a name may include its site


def classify_field_strength(metadata: dict[str, Any]) -> FieldClass | None:
    """Return the class of the field strength that `metadata` states, or None if it states none."""
    tesla = _parse_number(find_field(metadata, "MagneticFieldStrength"))
    if tesla > 20:  # millitesla, or from some older scanners gauss
        tesla /= 1000 if tesla < 5000 else 10000
    if not tesla:
        frequency = _parse_number(find_field(metadata, "ImagingFrequency"))
        tesla = (frequency / 1e6 if frequency > 1e4 else frequency) / _MHZ_PER_TESLA
    if not tesla:
        return None
    if tesla <= _MAX_LOW_FIELD_TESLA:
        return "low"
    return "high" if tesla >= _MIN_HIGH_FIELD_TESLA else "middle"


@cache
def _normalize_key(key: str) -> str:
    return re.sub(r"0x|^x(?=\d)|[\W_]", "", key.lower())


def _parse_number(text: str | None) -> float:
    match = re.match(r"\[?'?\s*(\d*[.,]?\d+)", text or "")
    return float(match[1].replace(",", ".")) if match else 0.0


def _validate_entities(sidecar: Path, content: dict[str, Any], entities: dict[str, Any]) -> None:
    for key in content.keys() & entities.keys():
        if str(content[key]).lstrip("0") != str(entities[key]).lstrip("0"):
            raise DataError(
                f"{sidecar}: {key} is '{content[key]}', but the image's file name has "
                f"'{entities[key]}'. Correct one of them."
            )


def _list_sidecars(directory: Path) -> list[Path]:
    paths = (path for path in directory.iterdir() if path.name.endswith(".json"))
    return sorted(paths, key=lambda path: (path.name.count("_"), path.name))


@cache
def _list_root_sidecars(root: Path, _mtime_ns: int) -> list[Path]:
    """Cache the listing of `root`. `_mtime_ns` is part of the key, so a change invalidates it."""
    return _list_sidecars(root)
