"""What the dataset says about each scan, for the group tables and `group --group-by`."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from gambas_app.bids.age_columns import is_scan_age_column
from gambas_app.bids.fusion import is_fast_scan
from gambas_app.bids.index import Scan
from gambas_app.bids.sidecars import find_field
from gambas_app.bids.subject_tables import BIRTH_DATE_COLUMNS, SCAN_DATE_COLUMNS
from gambas_app.bids.tables import MISSING_ALIASES, normalize_column_name
from gambas_app.errors import UsageError

SEXES = {"m": "M", "male": "M", "f": "F", "female": "F", "o": "O", "other": "O"}
# The group tables have their own form of these. A scan's date and age would give the date of birth.
_OMITTED_COLUMNS = {
    *("participant_id", "session_id", "session", "ses", "filename", "sex", "site"),
    *BIRTH_DATE_COLUMNS,
    *SCAN_DATE_COLUMNS,
}


@dataclass(frozen=True)
class Covariates:
    """One scan's `columns` in the dataset's tables, and the fields of its `sidecar`."""

    columns: Mapping[str, str] = field(default_factory=dict)
    sidecar: dict[str, Any] = field(default_factory=dict)
    site: str | None = None
    is_fast: bool = False

    @classmethod
    def from_scan(cls, scan: Scan) -> Self:
        """Return the covariates of `scan`, whose tables have been read."""
        return cls(scan.table_metadata.columns, scan.metadata, scan.site, is_fast_scan(scan))

    @property
    def sex(self) -> str | None:
        """F, M or O for their usual spellings, and any other code unchanged."""
        columns = self.columns
        sex = columns.get("sex") or columns.get("gender") or find_field(self.sidecar, "PatientSex")
        return None if not sex or sex.lower() in MISSING_ALIASES else SEXES.get(sex.lower(), sex)

    def select_user_columns(self) -> dict[str, str]:
        """Return `columns` without identifiers, dates, sex, site and ages at the scan."""
        return {
            name: cell
            for name, cell in self.columns.items()
            if name not in _OMITTED_COLUMNS and not is_scan_age_column(name)
        }


def assign_groups(covariates: Mapping[str, Covariates], name: str) -> dict[str, str]:
    """Return each scan's value in the column `name`, or else in that sidecar field, by source."""
    column = normalize_column_name(name)
    if column in ("site", "sex"):
        values = {source: getattr(each, column) for source, each in covariates.items()}
    else:
        values = {source: each.columns.get(column) for source, each in covariates.items()}
    if not any(values.values()):
        values = {source: find_field(each.sidecar, name) for source, each in covariates.items()}
    groups = {source: value for source, value in values.items() if value}
    # "Cape Town" and "cape town" are one site.
    spellings = {value.casefold(): value for value in sorted(groups.values(), reverse=True)}
    return {source: spellings[value.casefold()] for source, value in groups.items()}


def check_group_name(covariates: Mapping[str, Covariates], name: str) -> None:
    """Raise `UsageError` if no scan of `covariates` has a value for `--group-by name`."""
    if not assign_groups(covariates, name):
        columns = sorted({column for each in covariates.values() for column in each.columns})
        raise UsageError(
            f"--group-by {name}: no table has values in such a column, and no sidecar has such a "
            f"field. Check its name. The columns are: {', '.join(columns) or 'none'}."
        )
