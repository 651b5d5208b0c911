"""The time between two scans, from their dates and ages checked against each other."""

from dataclasses import dataclass

from gambas_app.bids.ages import DAYS_PER_MONTH, Age, compute_age_difference
from gambas_app.bids.dates import is_placeholder_date
from gambas_app.bids.index import Scan


@dataclass(frozen=True)
class Gap:
    """The `days` between two scans, or None if that is unknown."""

    days: float | None = None
    doubt: str | None = None  # why the dates or ages that the dataset has do not give `days`
    forbids_pair: bool = False  # they suggest two visits, whatever the session labels say


def get_max_gap_days(age_months: float | None) -> float:
    """Return the default maximum interval between paired scans at `age_months`.

    Younger brains change faster, so the limit is shorter. An unknown age gets the shortest.
    """
    return 14 if age_months is None or age_months < 12 else 30 if age_months < 60 else 90


def measure_gap(first_scan: Scan, second_scan: Scan) -> Gap:
    """Return the gap between `first_scan` and `second_scan`, by date or else by age."""
    first, second = first_scan.table_metadata, second_scan.table_metadata
    is_same_session = (first_scan.root, first_scan.session) == (
        second_scan.root,
        second_scan.session,
    )
    ages = [age for age in (first.age, second.age) if age and age.of_this_session]
    age_months = compute_age_difference(*ages) if len(ages) == 2 else None
    age_days = None if age_months is None else age_months * DAYS_PER_MONTH
    table_error = second_scan.error if second_scan.grid else None
    errors = [first.time_error, second.time_error, *second.age_errors, table_error]
    doubt = next(filter(None, errors), None)
    if first.time and second.time:
        date_days = (second.time - first.time).total_seconds() / 86400
        is_one_age = is_same_session and first.age == second.age  # which cannot check the dates
        if age_days is not None and not is_one_age:
            tolerance_days = _get_resolution_days(ages) + get_max_gap_days(ages[0].months)
            if abs(date_days - age_days) > tolerance_days:
                return Gap(
                    doubt=f"By acq_time it is {date_days:.0f} days later, but by age {age_days:.0f}, "
                    "so the dates may have been blanked or shifted.",
                    forbids_pair=True,
                )
        if is_same_session or not all(map(is_placeholder_date, (first.time, second.time))):
            return Gap(abs(date_days))
        doubt = "Both are dated 1 January, so acq_time seems to have been blanked."
    if age_days is None:
        return Gap(doubt=doubt)
    return _measure_gap_by_age(ages, round(abs(age_days), 6), is_same_session)


def _measure_gap_by_age(ages: list[Age], days: float, is_same_session: bool) -> Gap:
    is_within_rounding = days <= _get_resolution_days(ages) + 1e-3
    if is_same_session and is_within_rounding:
        return Gap(None if days else 0.0)
    if is_within_rounding and any(age.is_coarse for age in ages):
        doubt = "An age in whole years is too coarse to measure it."
        return Gap(doubt=doubt, forbids_pair=all(age.is_coarse for age in ages) and days > 0)
    return Gap(days)


def _get_resolution_days(ages: list[Age]) -> float:
    return max(age.resolution_months for age in ages) * DAYS_PER_MONTH
