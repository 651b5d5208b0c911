"""Lookup of another tool's image of a scan, for `--compare NAME=DIR`."""

from pathlib import Path

from gambas_app.bids.index import Scan, parse_entities

_IDENTIFYING_ENTITIES = ("subject", "session", "acquisition", "reconstruction", "run")


def find_comparisons(directory: Path, scan: Scan) -> list[Path]:
    """Return the T1w or T2w files in `directory` that best match `scan`.

    They conflict with none of its entities, and have the maximum number of entities in common.
    """
    subject = f"sub-{scan.subject}"
    paths = [*directory.glob(f"{subject}_*"), *directory.glob(f"{subject}/**/{subject}_*")]
    match_counts = {}
    for path in sorted(paths):
        if path.name.endswith(("_T1w.nii", "_T2w.nii", "_T1w.nii.gz", "_T2w.nii.gz")):
            entities = parse_entities(path)
            common_entities = [
                name for name in _IDENTIFYING_ENTITIES if name in entities and name in scan.entities
            ]
            is_same_session = entities.get("session") == scan.session
            if is_same_session and all(
                entities[name] == scan.entities[name] for name in common_entities
            ):
                match_counts[path] = len(common_entities)
    return [path for path, count in match_counts.items() if count == max(match_counts.values())]
