"""Which columns of a table hold an age, of which kind and unit, and the ages in one row."""

import math
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any, Literal, NamedTuple

from gambas_app.bids.ages import (
    MONTHS_PER_UNIT,
    TERM_MONTHS,
    Age,
    AgeKind,
    parse_age_unit,
    parse_duration,
)
from gambas_app.bids.sidecars import find_field, read_sidecar
from gambas_app.bids.tables import Row, normalize_column_name
from gambas_app.errors import UsageError

_WEEK = MONTHS_PER_UNIT["weeks"]
_MIN_AMBIGUOUS_AGE = 5  # unitless ages are read as years only if all are below this
_MAX_AGE_YEARS = 120
_MIN_POSTMENSTRUAL_WEEKS = 28
_GESTATION_RANGE_WEEKS = (20, 46)

_GESTATION_WORDS = {"ga", "gest", "gestation", "gestational"}
_POSTMENSTRUAL_WORDS = {"pma", "postmenstrual", "menstrual", "cga"}
_CORRECTED_WORDS = {"corrected", "adjusted"}
_CHRONOLOGICAL_WORDS = {"chronological", "chron", "postnatal", "natal", "uncorrected"}
_BIRTH_WORDS = {"birth", "delivery"}
_SCAN_WORDS = {"scan", "mri", "imaging", "acq", "acquisition", "session", "visit"}
_AGE_WORDS = {"age", *_GESTATION_WORDS, *_POSTMENSTRUAL_WORDS}
# A name with any other word, as in maternal_age or age_at_enrolment, is not the age at the scan.
_KNOWN_WORDS = {
    *(*_AGE_WORDS, *_CORRECTED_WORDS, *_CHRONOLOGICAL_WORDS, *_BIRTH_WORDS, *_SCAN_WORDS),
    *("at", "in", "of", "time", "post", "child", "infant", "baby", "participant", "subject", "patient"),
}  # fmt: skip
_WORD_PATTERN = re.compile("|".join(sorted({*_KNOWN_WORDS, *MONTHS_PER_UNIT}, key=len)[::-1]))

# "gestation" is the gestational age at birth. "unknown" only looks like the age at the scan.
ColumnKind = AgeKind | Literal["gestation", "unknown"]

_DESCRIPTION_PATTERNS: tuple[tuple[ColumnKind, str], ...] = (  # the first match decides
    ("chronological", r"\b(un|not |non.?)(corrected|adjusted|post.?menstrual)"),
    ("gestation", r"^gestational age.* at (birth|delivery)"),
    ("postmenstrual", r"post.?menstrual|\bpma\b|corrected gestational"),
    ("corrected", r"corrected|adjusted|from term|due date"),
    ("postmenstrual", r"^gestational|gestational weeks"),
)


@dataclass(frozen=True)
class AgeColumn:
    """The column `name`, which holds ages of `kind` in `unit` (None if nothing states one)."""

    name: str
    kind: ColumnKind
    unit: str | None = None


class _ColumnSummary(NamedTuple):
    is_whole: bool  # every value is a whole number
    ambiguous_row: Row | None  # one whose unitless value could be months or years


class AgeReader:
    """Reads ages from the tables of the dataset at `root`.

    `age_unit` applies to an `age` for which neither the cell nor a sidecar gives a unit. A method
    that takes `errors` appends a message to it for each unreadable cell that it needed.
    """

    def __init__(self, root: Path, age_unit: str | None) -> None:
        self.root, self.age_unit = root, age_unit
        self._columns: dict[tuple[Path, str], AgeColumn | None] = {}
        self._summaries: dict[tuple[Path, str], _ColumnSummary] = {}

    def read_age(self, row: Row, table: list[Row], errors: list[str]) -> Age | None:
        """Return the age at the scan in `row` of `table`, preferring one that counts from term."""
        corrected = self._read_first(row, table, ("corrected", "postmenstrual"), errors)
        birth = self._read_first(row, table, ("chronological",), [] if corrected else errors)
        if corrected is None:
            if (
                birth
                and birth.unit_assumed
                and (other := self._summarize_column(table, "age").ambiguous_row)
            ):
                raise UsageError(
                    f"{other.path}, line {other.line}: the age {other.cells['age']} has no unit, and a "
                    f"value of {_MIN_AMBIGUOUS_AGE} or more could be months or years. "
                    "Pass --age-unit, or add Units to the table's JSON sidecar."
                )
            return birth
        if birth is None or birth.is_coarse or birth.unit_assumed:
            return corrected
        return corrected.with_prematurity(birth.months - corrected.months)

    def read_prematurity(self, rows: list[Row], errors: list[str]) -> float | None:
        """Return the months from birth to term, by the first gestational age at birth in `rows`."""
        cell_errors = []
        for row in rows:
            for column in reversed(self._list_columns(row, ("gestation",))):  # weeks before days
                try:
                    return TERM_MONTHS - _parse_gestation(row.cells[column.name], column)
                except ValueError as error:
                    cell_errors.append(self.describe_cell(row, column.name, str(error)))
        errors += cell_errors[:1]
        return None

    def read_sidecar_age(self, metadata: dict[str, Any], errors: list[str]) -> Age | None:
        """Return the age in a scan's sidecar `metadata`."""
        for key in ("Age", "PatientAge"):
            if (text := find_field(metadata, key)) is None or text.lower() == "n/a":
                continue
            try:
                column = AgeColumn("age", "chronological", self.age_unit)
                age = _parse_age(text, column, f"the sidecar's {key}")
                if age.months == 0 and age.is_coarse:
                    raise ValueError("is a placeholder, or too coarse. Write the age as in 006M.")
                if age.unit_assumed and age.months >= 12 * _MIN_AMBIGUOUS_AGE:
                    raise ValueError("could be months or years. Pass --age-unit.")
                return age
            except ValueError as error:
                errors.append(f"The sidecar's {key}: '{text}' {error}")
        return None

    def list_unread_columns(self, rows: list[Row]) -> list[str]:
        """Return a message for each column of `rows` that looks like an age at the scan but is not read."""
        message = "is not known to be the age at the scan. If it is, name the column age_months or pma_weeks."
        return [
            self.describe_cell(row, column.name, message)
            for row in rows
            for column in self._list_columns(row, ("unknown", "gestation"))
            if not _BIRTH_WORDS & set(_split_words(column.name))
        ]

    def describe_cell(self, row: Row, column: str, message: str) -> str:
        """Return `message` after the location and value of `column` in `row`."""
        return row.describe_cell(column, message, self.root)

    def _read_first(
        self, row: Row, table: list[Row], kinds: tuple[ColumnKind, ...], errors: list[str]
    ) -> Age | None:
        """Return the age in the first valid column of `kinds`."""
        for column in self._list_columns(row, kinds):
            try:
                age = _parse_age(row.cells[column.name], column, self._get_source(row))
                self._reject_ambiguous_origin(age, row)
            except ValueError as error:
                errors.append(self.describe_cell(row, column.name, str(error)))
                continue
            if age.is_coarse:  # 1.0 is exact if another row has 1.25
                return replace(age, is_coarse=self._summarize_column(table, column.name).is_whole)
            return age
        return None

    def _summarize_column(self, table: list[Row], column: str) -> _ColumnSummary:
        key = (table[0].path, column)
        if key not in self._summaries:
            self._summaries[key] = _parse_column(table, column)
        return self._summaries[key]

    def _reject_ambiguous_origin(self, age: Age, row: Row) -> None:
        """A table whose "age" at birth is about 40 weeks may count the age at the scan likewise."""
        for column in self._list_columns(row, ("gestation",)):
            is_named_age = not _GESTATION_WORDS & set(_split_words(column.name))
            is_weeks = age.kind == "chronological" and age.unit == "weeks"
            if is_named_age and is_weeks and age.months >= _MIN_POSTMENSTRUAL_WEEKS * _WEEK:
                raise ValueError(
                    f"could be postmenstrual, like {column.name}. If so, name the column pma_weeks; "
                    f"if not, rename {column.name} to gestational_age_weeks."
                )

    def _get_source(self, row: Row) -> str:
        return row.path.relative_to(self.root).as_posix()

    def _list_columns(self, row: Row, kinds: tuple[ColumnKind, ...]) -> list[AgeColumn]:
        """Return the columns of `kinds` that have a value in `row`, the smallest unit first."""
        columns = []
        for name in filter(row.get_value, row.cells):
            if (row.path, name) not in self._columns:
                self._columns[row.path, name] = self._classify_column(row.path, name)
            if (column := self._columns[row.path, name]) and column.kind in kinds:
                columns.append(column)
        return sorted(columns, key=_rank_column)

    def _classify_column(self, table_path: Path, name: str) -> AgeColumn | None:
        words = _split_words(name)
        if not _AGE_WORDS & set(words):
            return None
        units = set(filter(None, map(parse_age_unit, words)))
        if len(units) > 1 or not _are_known_words(words):
            return AgeColumn(name, "unknown") if "age" in words else None
        fields = self._read_column_fields(table_path, name)
        unit_text = fields.get("units") or fields.get("unit", "")
        units = units or set(
            filter(None, map(parse_age_unit, re.findall(r"[a-z]{2,}|^\w$", unit_text)))
        )
        if name == "age" and unit_text and len(units) != 1:
            raise UsageError(
                f"{table_path}: its JSON sidecar has age.Units '{unit_text}'. "
                f"Set it to one of {', '.join(MONTHS_PER_UNIT)}."
            )
        descriptions = [fields.get("longname", ""), fields.get("description", ""), unit_text]
        unit = units.pop() if len(units) == 1 else None
        kind = _find_column_kind(words, descriptions, unit)
        if unit:
            return AgeColumn(name, kind, unit)
        if kind in ("postmenstrual", "gestation"):
            return AgeColumn(name, kind, "weeks")
        return AgeColumn(name, kind, self.age_unit if name == "age" else None)

    def _read_column_fields(self, table_path: Path, name: str) -> dict[str, str]:
        """Return, in lower case, what the table's own and inherited sidecars say of column `name`."""
        fields: dict[str, str] = {}
        root_sidecar = self.root / f"{table_path.stem.split('_')[-1]}.json"
        for sidecar in dict.fromkeys((root_sidecar, table_path.with_suffix(".json"))):
            content = read_sidecar(sidecar) if sidecar.exists(follow_symlinks=False) else {}
            for key, entry in content.items():
                if normalize_column_name(key) == name and isinstance(entry, dict):
                    fields |= {field.lower(): str(text).lower() for field, text in entry.items()}
        return fields


def _rank_column(column: AgeColumn) -> tuple[bool, float]:
    return column.name == "age", MONTHS_PER_UNIT.get(column.unit or "", math.inf)


@cache
def is_scan_age_column(name: str) -> bool:
    """Return whether the column `name` is known by its name to hold the age at the scan."""
    words = _split_words(name)
    return (
        bool(_AGE_WORDS & set(words))
        and _are_known_words(words)
        and _find_column_kind(words, [], None) not in ("gestation", "unknown")
    )


def _are_known_words(words: list[str]) -> bool:
    return all(word in _KNOWN_WORDS or parse_age_unit(word) for word in words)


def _split_words(name: str) -> list[str]:
    """Split a normalised column `name`, and its compounds of known words such as "ageatscan"."""
    words = []
    for part in re.findall(r"[a-z0-9]+", name):
        words += [part] if _WORD_PATTERN.sub("", part) else _WORD_PATTERN.findall(part)
    return words


def _find_column_kind(words: list[str], descriptions: list[str], unit: str | None) -> ColumnKind:
    """Return the kind that the `words` of a column's name state, or else its `descriptions`."""
    if _BIRTH_WORDS.intersection(words):
        return "gestation"
    if _POSTMENSTRUAL_WORDS.intersection(words):
        return "postmenstrual"
    if _GESTATION_WORDS.intersection(words):
        if _CORRECTED_WORDS.intersection(words):  # ga_corrected_age may count from term
            return "postmenstrual" if words[0] in _CORRECTED_WORDS else "unknown"
        text = " ".join(descriptions)
        is_described_at_scan = re.search(r"\b(scan|mri)", text) and not re.search(
            "birth|deliver", text
        )
        return (
            "postmenstrual"
            if _SCAN_WORDS.intersection(words) or is_described_at_scan
            else "gestation"
        )
    if _CORRECTED_WORDS.intersection(words):
        return "corrected"
    for kind, pattern in () if _CHRONOLOGICAL_WORDS.intersection(words) else _DESCRIPTION_PATTERNS:
        if any(re.search(pattern, text) for text in descriptions):
            # No one counts postmenstrual months, so the text may be about another column.
            return "unknown" if kind == "postmenstrual" and unit in ("months", "years") else kind
    return "chronological"


def _parse_age(text: str, column: AgeColumn, source: str) -> Age:
    """Return the age in the cell `text` of `column`, or raise `ValueError` with the cause."""
    assert column.kind != "gestation" and column.kind != "unknown"
    number, cell_unit = parse_duration(text)
    unit = cell_unit or column.unit
    if unit is None and column.name != "age":
        raise ValueError(
            "has no unit. State it in the column's name, as in age_months, corrected_age_weeks or "
            "pma_weeks (postmenstrual)."
        )
    months = number * MONTHS_PER_UNIT[unit or "years"]
    if column.kind == "chronological" and months < 0:
        raise ValueError(
            "is negative. If it counts from term, name the column corrected_age_weeks."
        )
    if unit and months > 12 * _MAX_AGE_YEARS:
        raise ValueError(
            f"in {unit} exceeds {_MAX_AGE_YEARS} years. Correct the value or its unit."
        )
    if column.kind == "postmenstrual":
        months -= TERM_MONTHS
    age = Age(months, text, unit or "years", source, unit_assumed=unit is None, kind=column.kind)
    check_minimum_age(age)
    return replace(age, is_coarse=age.resolution_months >= MONTHS_PER_UNIT["years"])


def check_minimum_age(age: Age) -> None:
    """Raise `ValueError` if `age` is too far before term to be supported."""
    weeks = (age.months + TERM_MONTHS) / _WEEK
    if round(weeks, 6) < _MIN_POSTMENSTRUAL_WEEKS:
        raise ValueError(
            f"gives {weeks:.1f} postmenstrual weeks, below the minimum of {_MIN_POSTMENSTRUAL_WEEKS}. "
            "Check the value and its unit."
        )


def _parse_gestation(text: str, column: AgeColumn) -> float:
    """Return the gestational age at birth in the cell `text`, in months."""
    number, cell_unit = parse_duration(text)
    months = number * MONTHS_PER_UNIT[cell_unit or column.unit or "weeks"]
    min_weeks, max_weeks = _GESTATION_RANGE_WEEKS
    if not min_weeks <= months / _WEEK <= max_weeks:
        raise ValueError(
            f"is not a gestational age at birth of {min_weeks} to {max_weeks} weeks. Correct it, or write n/a."
        )
    return months


def _parse_column(table: list[Row], column: str) -> _ColumnSummary:
    durations = []
    for row in table:
        with suppress(ValueError):
            durations.append((row, *parse_duration(row.cells.get(column, ""))))
    return _ColumnSummary(
        all(number.is_integer() for _, number, _ in durations),
        next((row for row, n, unit in durations if not unit and n >= _MIN_AMBIGUOUS_AGE), None),
    )
