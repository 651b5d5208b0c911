"""Tolerant parsing of a dataset's TSV files, and TSV output that is safe in a spreadsheet."""

import csv
import io
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gambas_app.bids.annex import check_retrieved
from gambas_app.errors import DataError
from gambas_app.files import hash_values, write_text

MISSING_VALUE = "n/a"
# How spreadsheets and statistics programs write a missing number. As a label, each is a value.
MISSING_ALIASES = {"na", "#n/a", "nan", "null", "none", "unknown", "-", "?"}


@dataclass(frozen=True)
class Row:
    """The `cells` on the 1-based `line` of the TSV file at `path`."""

    path: Path
    line: int
    cells: dict[str, str]  # keyed by normalised column name; empty and n/a cells are omitted
    error: str | None = None  # why its cells may be in the wrong columns

    def get_value(self, column: str) -> str | None:
        """Return the number, date or name in `column`, or None if it is missing or a word like NA."""
        cell = self.cells.get(column)
        return None if cell is None or cell.lower() in MISSING_ALIASES else cell

    def describe_cell(self, column: str, message: str, root: Path | None = None) -> str:
        """Return the location (relative to `root`) and value of `column`, followed by `message`."""
        path = self.path.relative_to(root).as_posix() if root else self.path
        return (
            f"{path}, line {self.line}, column {column}: '{self.cells.get(column, '')}' {message}"
        )

    def make_error(self, column: str, message: str) -> DataError:
        """Return an error that gives the location and value of `column`, followed by `message`."""
        return DataError(self.describe_cell(column, message))


def get_file_key(filename: str) -> str:
    """Return the lower-case stem of `filename`, which may be a POSIX or Windows path."""
    return filename.replace("\\", "/").rsplit("/", 1)[-1].split(".")[0].lower()


def normalize_column_name(name: str) -> str:
    """Convert `name` to snake case: "Age (months)" becomes "age_months"."""
    return re.sub(r"[\s_()\[\]-]+", "_", name.lower()).strip("_")


def read_table(
    path: Path, key_column: str, *, strict: bool = True, required_columns: Sequence[str] = ()
) -> list[Row]:
    """Return the rows of the TSV file at `path` that have a value in `key_column`.

    The header is the first line that contains `key_column`, and must also have `required_columns`.
    A missing file gives an empty list.
    Without `strict`, a defect matters only to the caller that needs it: a row with extra cells has
    an `error`, and duplicate columns that disagree give a cell such as "3 or 4".
    """
    check_retrieved(path)
    try:
        text = path.read_text(encoding="utf-8-sig")
        reader = csv.reader(io.StringIO(text), delimiter="\t", strict=True)
        lines = [(reader.line_num, [" ".join(cell.split()) for cell in cells]) for cells in reader]
    except FileNotFoundError:
        return []
    except (OSError, UnicodeDecodeError, csv.Error) as error:
        raise DataError(
            f"{path}: cannot be read ({error}). Save it as tab-separated UTF-8."
        ) from error

    remaining_lines = (line for line in lines if any(line[1]))
    header = next(
        (
            names
            for _, cells in remaining_lines
            if key_column in (names := list(map(normalize_column_name, cells)))
        ),
        [],
    )
    for name in (key_column, *required_columns):
        if name not in header:
            raise DataError(
                f"{path}: has no column {name}. Add it, and separate the columns with tabs."
            )
    for name in header if strict else [key_column]:
        if name and header.count(name) > 1:
            raise DataError(f"{path}: has a duplicate column {name}. Remove or rename it.")
    rows = [_make_row(path, line_number, header, cells) for line_number, cells in remaining_lines]
    for row in rows:
        if row.error and (strict or key_column not in row.cells):
            raise DataError(row.error)
    return [row for row in rows if key_column in row.cells]


def _make_row(path: Path, line_number: int, header: list[str], cells: list[str]) -> Row:
    values: dict[str, str] = {}
    for name, cell in zip(header, cells, strict=False):
        if name and cell.lower() not in ("", MISSING_VALUE):
            values[name] = cell if values.get(name, cell) == cell else f"{values[name]} or {cell}"
    error = (
        f"{path}, line {line_number}: has {len(cells)} cells, but the header has {len(header)}. "
        "Remove the extra tabs."
    )
    return Row(path, line_number, values, error if any(cells[len(header) :]) else None)


class LabelIndex:
    """An index of `rows` by the label in `column`, whose entity `prefix` is "sub" or "ses".

    `sub-01`, `01` and a spreadsheet's `1` all match the label `01`.
    """

    def __init__(self, rows: Iterable[Row], column: str, prefix: str) -> None:
        self.prefix = prefix
        self.rows: dict[str, list[tuple[str, Row]]] = {}
        for row in rows:
            label = re.sub(f"(?i)^{prefix}[-_]", "", row.cells.get(column, "").lstrip("'"))
            self.rows.setdefault(_normalize_label(label), []).append((label, row))

    def find_rows(self, label: str, directory: Path) -> list[Row]:
        """Return the rows that match `label` exactly, or else after normalisation.

        A normalised match never returns the row of another subject or session in `directory`.
        """
        key = _normalize_label(label)
        candidates = self.rows.get(key, [])
        exact_matches = [row for row_label, row in candidates if row_label == label]
        if exact_matches or not candidates:
            return exact_matches
        directory_labels = {
            path.name.split("-", 1)[1]
            for path in directory.glob(f"{self.prefix}-*")
            if path.is_dir()
        }
        colliding_labels = {
            other for other in directory_labels if other != label and _normalize_label(other) == key
        }
        matches = [row for row_label, row in candidates if row_label not in colliding_labels]
        if matches and colliding_labels - {row_label for row_label, _ in candidates}:
            raise DataError(
                f"{matches[0].path}, line {matches[0].line}: the label matches both "
                f"{self.prefix}-{label} and {self.prefix}-{min(colliding_labels)}. "
                "Write it exactly as in the directory name."
            )
        return matches


def _normalize_label(label: str) -> str:
    return re.sub(r"^(\d+)\.0+$", r"\1", label).lower().lstrip("0")


def make_id(*values: Any) -> str:
    """Return a hash of `values` that a spreadsheet does not convert to a number."""
    return f"x{hash_values(*values)[:24]}"


def write_table(path: Path, columns: Sequence[str], rows: Iterable[Mapping[str, Any]]) -> None:
    """Write the `columns` of `rows` to `path` as TSV. Missing and non-finite values become n/a."""
    rows = list(rows)
    write_columns(path, {column: [row.get(column) for row in rows] for column in columns})


def write_columns(path: Path, columns: Mapping[str, Sequence[Any]]) -> None:
    """Write `columns`, which are keyed by name, to `path` as `write_table` does."""
    rows = zip(*map(_format_column, columns.values()), strict=True)
    # csv.writer would scan every character of every repeated cell, and take five times as long.
    lines = map("\t".join, [map(_format_cell, columns), *rows])
    write_text(path, "\n".join(lines) + "\n")


def _format_column(cells: Sequence[Any]) -> Iterable[str]:
    texts = {cell: _format_cell(cell) for cell in set(cells)}  # most cells of a tidy table repeat
    return map(texts.__getitem__, cells)


def _format_cell(value: Any) -> str:
    if value is None or value == "" or (isinstance(value, float) and not math.isfinite(value)):
        return MISSING_VALUE
    if isinstance(value, bool):
        return str(value).lower()
    if not isinstance(value, str):
        return f"{value:.7g}"
    text = " ".join(value.split())
    # Escape text that a spreadsheet would evaluate as a formula.
    is_formula = text.startswith(("=", "+", "-", "@")) and not re.fullmatch(r"[+-][\d.]+", text)
    text = f"'{text}" if is_formula else text
    return '"' + text.replace('"', '""') + '"' if '"' in text else text
