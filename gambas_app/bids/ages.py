"""Ages: their units, how they are written, and their correction for prematurity."""

import re
from dataclasses import dataclass, field, replace
from typing import Annotated, Literal, Self

from pydantic import Field

DAYS_PER_MONTH = 365.25 / 12
MONTHS_PER_UNIT = {
    "days": 1 / DAYS_PER_MONTH,
    "weeks": 7 / DAYS_PER_MONTH,
    "months": 1.0,
    "years": 12.0,
}
TERM_MONTHS = 40 * MONTHS_PER_UNIT["weeks"]  # as a postmenstrual age

# What an age counts from: birth, term, or the mother's last menstrual period.
AgeKind = Literal["chronological", "corrected", "postmenstrual"]

_UNIT_ALIASES = {
    "days": ("d", "day"),
    "weeks": ("w", "wk", "week"),
    "months": ("m", "mo", "mth", "month"),
    "years": ("y", "yr", "year"),
}
_NUMBER = r"\d+(?:[.,]\d*)?(?:e[+-]?\d+)?|\.\d+"
_TERM_PATTERN = re.compile(rf"({_NUMBER})\+?\s*([a-z]*)\.?\s*")


@dataclass(frozen=True)
class Age:
    """An age in `months`, with the cell `value`, `unit`, `kind` and `source` it was parsed from.

    `months` counts from term where the dataset allows it, and otherwise from birth. The field
    names are keys in stored results.
    """

    months: float
    value: str
    unit: str
    source: str
    unit_assumed: bool = False
    of_this_session: bool = True  # False if an adult's single age applies to all sessions
    kind: Annotated[AgeKind, Field(exclude_if=lambda k: k == "chronological")] = "chronological"
    # The time from birth to term, which is negative for a birth after 40 weeks.
    prematurity_months: Annotated[float | None, Field(exclude_if=lambda m: m is None)] = None
    # Whether its source gives whole years only. It is not stored.
    is_coarse: Annotated[bool, Field(exclude=True)] = field(default=False, compare=False)

    @property
    def chronological_months(self) -> float | None:
        """The age from birth, if it is known."""
        if self.prematurity_months is not None:
            return self.months + self.prematurity_months
        return self.months if self.kind == "chronological" else None

    @property
    def corrected_months(self) -> float | None:
        """The age from term, if it is known."""
        is_corrected = self.kind != "chronological" or self.prematurity_months is not None
        return self.months if is_corrected else None

    @property
    def resolution_months(self) -> float:
        """The step of the last significant digit of `value`: 0.1 for 3.50 months."""
        decimals = re.search(r"[.,](\d*?)0*\D*$", self.value)
        return MONTHS_PER_UNIT[self.unit] / 10 ** len(decimals[1] if decimals else "")

    def with_prematurity(self, prematurity_months: float) -> Self:
        """Return a copy that counts from term, which came `prematurity_months` after birth."""
        months = self.months - prematurity_months if self.corrected_months is None else self.months
        return replace(self, months=months, prematurity_months=prematurity_months)

    def describe(self) -> str:
        """Return the age and its origin, as in "6.0 months (26 weeks in participants.tsv)"."""
        has_own_unit = re.search(r"(?i)[a-z]\.?$|\+ ?\d$", self.value)
        origin = f"{self.value}{'' if has_own_unit else f' {self.unit}'} in {self.source}"
        if self.corrected_months is None:
            return f"{self.months:.1f} months ({origin})"
        birth = self.chronological_months
        from_birth = "" if birth is None else f", {birth:.1f} from birth"
        return f"{self.months:.1f} months from term{from_birth} ({self.kind} age of {origin})"


def parse_age_unit(text: str) -> str | None:
    """Return the key of `MONTHS_PER_UNIT` that `text` (such as "Wks") denotes, or None."""
    text = text.strip().lower()
    singular = text if len(text) == 1 else text.removesuffix("s")
    return next((unit for unit, aliases in _UNIT_ALIASES.items() if singular in aliases), None)


def parse_duration(text: str) -> tuple[float, str | None]:
    """Return the number and the unit, if any, in `text`. Raise `ValueError` if it has neither.

    `text` is such as "-3,5", "006M", "1y 6m", ISO 8601's "P1Y6M" or the obstetric "28+3". Several
    terms are added up in the smallest of their units.
    """
    text = text.lower().lstrip("'").replace("\N{MINUS SIGN}", "-")
    sign = -1 if text.startswith("-") else 1
    text = re.sub(r"^(\d\d) ?\+ ?([0-6])$", r"\1w\2d", re.sub(r"^[+-]?p?", "", text))
    terms = _TERM_PATTERN.findall(text)
    units = [unit for _, name in terms if (unit := parse_age_unit(name))]
    is_bare_number = len(terms) == 1 and not terms[0][1]
    if (
        not terms
        or _TERM_PATTERN.sub("", text)
        or not (is_bare_number or len(set(units)) == len(terms))
    ):
        raise ValueError("is not a single age. Write a number such as 3.5, or n/a.")
    if any(re.fullmatch(r"[1-9]\d{0,2},\d{3}", number) for number, _ in terms):
        raise ValueError(
            "has a comma that could be a decimal or thousands separator. Write it without the comma."
        )
    numbers = [sign * float(number.replace(",", ".")) for number, _ in terms]
    if is_bare_number:
        return numbers[0], None
    smallest_unit = min(units, key=MONTHS_PER_UNIT.__getitem__)
    factors = [MONTHS_PER_UNIT[unit] / MONTHS_PER_UNIT[smallest_unit] for unit in units]
    return sum(n * factor for n, factor in zip(numbers, factors, strict=True)), smallest_unit


def compute_age_difference(first: Age, second: Age) -> float | None:
    """Return `second` minus `first` in months, or None if they share no origin to count from."""
    for start, end in (
        (first.chronological_months, second.chronological_months),
        (first.corrected_months, second.corrected_months),
    ):
        if start is not None and end is not None:
            return end - start
    return None
