"""Dates in tables and sidecars."""

import re
from datetime import datetime

INVALID_DATE_MESSAGE = "is not a valid date. Use the format 2024-03-31T14:30:00, or n/a."
_ISO_PATTERN = re.compile(r"(\d{4})[-/](\d\d?)[-/](\d\d?)(?:[T ](\d\d?):(\d\d)(?::(\d\d?))?.*)?")
_DICOM_PATTERN = re.compile(r"(\d{4})(\d\d)(\d\d)(?:(\d\d)(\d\d)(\d\d).*)?")


def parse_datetime(text: str) -> datetime | None:
    """Return the year-first date and optional time in `text`, or None if it holds none."""
    match = _ISO_PATTERN.fullmatch(text) or _DICOM_PATTERN.fullmatch(text)
    try:
        return datetime(*(int(part or 0) for part in match.groups())) if match else None  # type: ignore[arg-type]
    except ValueError:
        return None


def is_placeholder_date(time: datetime) -> bool:
    """Return whether `time` is on 1 January, as are blanked dates and those cut to their year."""
    return (time.month, time.day) == (1, 1)
