"""Validation of the cells that the ID table and the key share."""

import re
from datetime import date

from gambas_app.bids.covariates import SEXES
from gambas_app.bids.dates import parse_datetime
from gambas_app.bids.tables import Row


def get_required_cell(row: Row, column: str) -> str:
    """Return the cell of `row` in `column`, or raise `DataError` if it is empty."""
    if column not in row.cells:
        raise row.make_error(column, "is missing. Fill it in.")
    return row.cells[column]


def parse_patient_id(row: Row) -> str:
    """Return the patient_id of `row`, unless a spreadsheet has formatted it as a number."""
    patient_id = get_required_cell(row, "patient_id")
    if re.fullmatch(r"(?i)\d[.,]\d+e\+\d+", patient_id):
        raise row.make_error(
            "patient_id", "was formatted as a number. Write its digits in a text column."
        )
    return patient_id


def parse_label(row: Row, column: str, prefix: str) -> str:
    """Return the BIDS label in `column` of `row`, with the entity `prefix`, such as "sub-"."""
    match = re.fullmatch(rf"(?i)'?(?:{prefix})?([a-z0-9]+)", get_required_cell(row, column), re.A)
    if match is None:
        raise row.make_error(column, "is not a BIDS label. Use only letters and digits.")
    return prefix + match[1]


def parse_date(row: Row, column: str) -> date | None:
    """Return the date in `column` of `row`, or None if the cell is missing."""
    if (text := row.get_value(column)) is None:
        return None
    if (time := parse_datetime(text)) is None:
        raise row.make_error(column, "is not a valid date. Use the format 2024-03-31, or n/a.")
    return time.date()


def parse_sex(row: Row) -> str | None:
    """Return the sex in `row` as M, F or O, or None if the cell is missing."""
    if (text := row.get_value("sex")) and text.lower() not in SEXES:
        raise row.make_error("sex", "is not a known value. Write M, F, O or n/a.")
    return SEXES[text.lower()] if text else None
