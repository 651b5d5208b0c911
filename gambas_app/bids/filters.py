"""`--bids-filter-file`: entity queries that select scans or override their field class."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from bids.layout import Config

from gambas_app.bids.index import Scan, has_low_field_voxels
from gambas_app.errors import UsageError
from gambas_app.files import read_json

_ENTITY_ALIASES = {
    "sub": "subject",
    "ses": "session",
    "acq": "acquisition",
    "rec": "reconstruction",
}
_SUPPORTED_SECTIONS = ("t2w", "low_field", "high_field")
_IGNORED_SECTIONS = ("t1w", "flair", "bold", "sbref", "fmap", "roi", "dwi")
_EXCLUDED_REASON = "It is excluded by --bids-filter-file."

Query = dict[str, Any]


@dataclass(frozen=True)
class Filters:
    """The `queries` of a filter file, keyed by section: t2w, low_field or high_field."""

    queries: dict[str, Query] = field(default_factory=dict)

    @classmethod
    def from_file(cls, path: Path | None) -> Self:
        """Parse the JSON file at `path`, ignoring other apps' sections. None gives no filters."""
        queries = {}
        valid_entities = Config.load("bids").entities if path else {}
        for section, query in (read_json(path) if path else {}).items():
            if section.lower() in _IGNORED_SECTIONS:
                continue
            if section.lower() not in _SUPPORTED_SECTIONS or not isinstance(query, dict):
                raise UsageError(
                    f"{path}: section '{section}' is invalid. Each section must be a JSON object "
                    f"named one of {', '.join(_SUPPORTED_SECTIONS)}."
                )
            query = {_ENTITY_ALIASES.get(name, name): expected for name, expected in query.items()}
            if unknown_entities := sorted(query.keys() - valid_entities):
                raise UsageError(
                    f"{path}: '{unknown_entities[0]}' is not a BIDS entity. Use one such as session, acquisition or run."
                )
            queries[section.lower()] = query
        return cls(queries)

    def classify_scan(self, scan: Scan) -> None:
        """Override `scan.field_class`, or set `scan.skip_reason`, according to the queries."""
        is_high_field = scan.field_class == "high"
        # A query overrides the metadata, unless the voxel size also indicates high field.
        is_confirmed_high = is_high_field and not (scan.grid and has_low_field_voxels(scan.grid))
        is_confirmed_high &= not scan.is_field_guessed
        # A query that was written for T2w scans must not promote a low-field T1w beside them.
        can_be_high = scan.contrast == "T2w" or is_high_field
        if self._match_section("high_field", scan) and can_be_high:
            scan.field_class, scan.is_field_guessed = "high", False
        elif self._match_section("low_field", scan) and not is_confirmed_high:
            scan.field_class, scan.is_field_guessed = "low", False
        elif ("high_field" if is_high_field else "low_field") in self.queries:
            scan.skip_reason = _EXCLUDED_REASON
        if scan.field_class != "high" and self._match_section("t2w", scan) is False:
            scan.skip_reason = _EXCLUDED_REASON

    def _match_section(self, section: str, scan: Scan) -> bool | None:
        """Return whether `scan` matches the query in `section`, or None if there is no query."""
        if section not in self.queries:
            return None
        entities = scan.entities | {"datatype": "anat", "session": scan.session}
        return all(
            any(
                _match_entity(entities.get(name), value)
                for value in (expected if isinstance(expected, list) else [expected])
            )
            for name, expected in self.queries[section].items()
        )


def _match_entity(actual: Any, expected: Any) -> bool:
    """As in NiPreps, an `expected` of None matches an absent entity, and "*" any present one."""
    if expected is None or actual is None:
        return expected is actual
    if isinstance(actual, int) and str(expected).isdigit():
        return actual == int(expected)
    return expected == "*" or str(actual) == str(expected).removeprefix("ses-").removeprefix("sub-")
