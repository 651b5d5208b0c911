"""The flags that planning raises about a scan's age and field strength."""

from gambas_app.bids.index import Scan
from gambas_app.bids.subject_tables import ScanMetadata
from gambas_app.imaging.scan import Flags

# Every flag of `ScanInputs`, except no-age, which preprocessing also raises.
PLANNING_FLAGS = frozenset(
    ("age-unreadable", "coarse-age", "field-guessed", "not-axial", "pair-gap", "pair-tie", "plane-tie")
)  # fmt: skip
_MAX_COARSE_AGE_MONTHS = 24  # below this, one year spans several templates


def check_age_metadata(metadata: ScanMetadata) -> Flags:
    """Flag the unreadable age cells in `metadata`, and an infant's age in whole years."""
    age, errors, flags = metadata.age, " ".join((*metadata.age_errors, *metadata.age_hints)), {}
    if errors and age:
        flags["age-unreadable"] = f"The age used is {age.describe()}, without: {errors}"
    elif errors:
        flags["no-age"] = f"No age could be read, so the template is chosen by head size: {errors}"
    if age and age.is_coarse and age.months < _MAX_COARSE_AGE_MONTHS:
        flags["coarse-age"] = (
            f"The age {age.value} in {age.source} is in whole years, which is too coarse to choose "
            "an infant's template. Add age_months or age_days."
        )
    return flags


def check_field_guesses(sources: list[Scan], other_scans: list[Scan]) -> Flags:
    """Flag `sources` of guessed field strength, and `other_scans` that may be their reference."""
    messages = [
        f"{scan.path.name} is taken for low field by its voxel size alone."
        for scan in sources
        if scan.is_field_guessed
    ]
    for scan in other_scans:
        if scan.is_field_guessed and scan.field_class == "high" and scan.contrast != "FLAIR":
            messages.append(
                f"{scan.path.name} states no field strength, so it is not the reference."
            )
        elif scan.field_class is None and scan.error and scan.contrast == "T1w":
            messages.append(f"A T1w of unknown field strength is not the reference: {scan.error}")
    if not messages:
        return {}
    return {"field-guessed": f"{' '.join(messages)} State MagneticFieldStrength in each sidecar."}
