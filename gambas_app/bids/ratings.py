"""qc_ratings.tsv: the reviewer's rating of each scan, which lapses when the scan changes."""

from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from gambas_app.bids.results import RatingValue
from gambas_app.bids.tables import MISSING_VALUE, Row, get_file_key, read_table
from gambas_app.errors import DataError
from gambas_app.files import read_json, write_json

RATINGS_FILENAME = "qc_ratings.tsv"
_VALUES: dict[str, RatingValue] = {"pass": "pass", "fail": "fail"}


@dataclass(frozen=True)
class Rating:
    """One row. `fingerprint` identifies the images that were rated, if the row states it."""

    rating: RatingValue | None
    comment: str
    fingerprint: str | None


def read_ratings(
    output_directory: Path, sources: Collection[str], is_whole_study: bool
) -> dict[str, Rating]:
    """Return the ratings in `output_directory` by source. A row may give just the file's name.

    If `is_whole_study`, a rating of a scan that is not in `sources` raises `DataError`.
    """
    path = output_directory / RATINGS_FILENAME
    _check_for_misnamed_copy(path)
    sources_by_key = {get_file_key(source): source for source in sources}
    ratings: dict[str, Rating] = {}
    rows = read_table(path, "source", required_columns=["rating"])
    for row in rows:
        name, rating = row.cells["source"], _parse_rating(row)
        source = name if name in sources else sources_by_key.get(get_file_key(name), name)
        if is_whole_study and rating.rating and source not in sources:
            raise row.make_error(
                "source",
                "is no scan of this study. Copy it from group_status.tsv, or delete the row.",
            )
        earlier = ratings.get(source, rating)
        if earlier.rating and rating.rating and earlier.rating != rating.rating:
            raise row.make_error("source", "is rated both pass and fail. Delete one of its rows.")
        ratings[source] = earlier if earlier.rating else rating
    return ratings


def bind_ratings(
    ratings: Mapping[str, Rating], fingerprints: Mapping[str, str], record_path: Path
) -> dict[str, Rating]:
    """Give each of `ratings` that has no fingerprint the one that its scan had when first read.

    `fingerprints` are the current ones, by source. `record_path` stores the earlier ones.
    """
    recorded = read_json(record_path) if record_path.exists() else {}
    bound = dict(ratings)
    updated = {source: row for source, row in recorded.items() if source not in fingerprints}
    for source, rating in ratings.items():
        if rating.rating and not rating.fingerprint and source in fingerprints:
            earlier = Rating(**recorded.get(source, asdict(rating)))
            is_same_row = replace(earlier, fingerprint=None) == rating
            fingerprint = (is_same_row and earlier.fingerprint) or fingerprints[source]
            bound[source] = replace(rating, fingerprint=fingerprint)
            updated[source] = asdict(bound[source])
    if updated != recorded:
        write_json(record_path, updated)
    return bound


def _parse_rating(row: Row) -> Rating:
    text = row.get_value("rating")
    if text and text.lower() not in _VALUES:
        raise row.make_error("rating", f"is not a rating. Write pass, fail or {MISSING_VALUE}.")
    fingerprint = row.get_value("fingerprint")
    return Rating(
        _VALUES[text.lower()] if text else None,
        row.cells.get("comment", ""),
        fingerprint and fingerprint.lower(),
    )


def _check_for_misnamed_copy(path: Path) -> None:
    """A browser saves a second copy as "qc_ratings (1).tsv", and a spreadsheet as .txt or .csv."""
    modified_ns = path.stat().st_mtime_ns if path.exists() else 0
    for other in sorted(path.parent.glob(f"{path.stem}*")):
        if other.suffix != ".json" and other.stat().st_mtime_ns > modified_ns:
            raise DataError(
                f"{other}: seems to hold the latest ratings, but only {path.name} is read. Save it "
                "under that name as tab-separated text, or move it out of the directory."
            )
