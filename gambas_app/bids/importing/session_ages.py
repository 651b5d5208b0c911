"""A session's age in days, from the dates or the ages that its header gives."""

import re
from typing import NamedTuple

from gambas_app.bids.ages import DAYS_PER_MONTH, MONTHS_PER_UNIT, parse_duration
from gambas_app.bids.importing.series import Series
from gambas_app.bids.importing.subjects import Subject

_MAX_AGE_DAYS = 120 * 365
_TOLERANCE_DAYS = 3


class SessionAge(NamedTuple):
    """An exact age in `days` or, failing that, the header's `rounded` one, such as "003M"."""

    days: int | None = None
    rounded: str | None = None
    warning: str | None = None


def compute_session_age(series: Series, subject: Subject) -> SessionAge:
    """Return the age of `subject` at `series`. A rounded age is never converted to days."""
    stated, stated_days, unit_days = series.get_text("PatientAge").upper(), 0.0, 0.0
    if re.fullmatch(r"(?!000)\d{3}[DWMY]", stated):  # anonymisers write 000Y or 000D
        number, unit = parse_duration(stated)
        unit_days = MONTHS_PER_UNIT[str(unit)] * DAYS_PER_MONTH
        stated_days = number * unit_days

    def agrees_with_header(days: int) -> bool:
        return not stated_days or abs(days - stated_days) <= unit_days + _TOLERANCE_DAYS

    cause = "The date of birth or of the scan is missing, or blanked to 1 January"
    if subject.birth_date and series.scan_date:
        days = (series.scan_date - subject.birth_date).days
        is_from_table = subject.assignment and subject.assignment.birth_date
        if not 0 <= days < _MAX_AGE_DAYS:
            cause = f"The dates of birth and scan give an age of {days} days"
        elif agrees_with_header(days):
            return SessionAge(days, warning=None if days else "Its birth date is the scan's date.")
        elif is_from_table:
            return SessionAge(days, warning=f"--ids gives {days} days, but PatientAge is {stated}.")
        else:
            cause = f"The dates give {days} days, which contradicts PatientAge"
    elif series.flywheel_age_days and not stated_days:  # else it may be a copy of PatientAge
        years = round(series.flywheel_age_days / 365.25)
        if series.flywheel_age_days not in (365 * years, int(365.25 * years)):
            return SessionAge(series.flywheel_age_days)
        stated, stated_days = f"{years:03d}Y", series.flywheel_age_days
    if stated_days and stated.endswith("D"):
        return SessionAge(round(stated_days), warning=f"{cause}, so PatientAge {stated} is used.")
    outcome = f"its age is only known as {stated}" if stated_days else "it has no age"
    return SessionAge(
        rounded=stated if stated_days else None,
        warning=f"{cause}, so {outcome}. Give birth_date in --ids, or fill in age_days.",
    )
