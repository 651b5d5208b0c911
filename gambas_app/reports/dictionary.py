"""Tables for the user, each with its data dictionary."""

from pathlib import Path

import pandas as pd

from gambas_app.anatomy.structures import TISSUE_TOTALS, TOTAL_INTRACRANIAL
from gambas_app.bids.tables import write_columns
from gambas_app.evaluation.growth import CENTILE_COLUMNS, CENTILES
from gambas_app.evaluation.sessions import SESSION_REGIONS, get_volume_column
from gambas_app.files import write_json

_DEFINITIONS = {
    TOTAL_INTRACRANIAL: ": total brain and all CSF",
    "all CSF": ": ventricles and other CSF",
    "other CSF": ": the CSF outside the brain",
    **{name: f": {', '.join(parts)}" for name, parts in TISSUE_TOTALS.items()},
}
_COLUMNS = {
    "participant_id": "The child",
    "session_id": "The session",
    "source": "The low-field scan, relative to the BIDS dataset",
    "age_months": "Age at the scan: the corrected age if it is known, or else the chronological one",
    "chronological_age_months": "Age from birth",
    "corrected_age_months": "Age from term (40 postmenstrual weeks); negative before term",
    "group": "The scan's value in the column or sidecar field given to --group-by, or else its site",
    "model": "The enhancing model's name and the start of its SHA-256",
    "method": "The image: unenhanced, enhanced, highfield, or a name given to --compare",
    "segmenter": "What labelled the image and, after 'vs', the reference scan if that differs; n/a for image metrics",
    "region": "Where it was measured: brain, field of view, a tissue or a structure. The tissue 'other CSF' "
    "is the structure 'csf', which lies outside the brain; 'all CSF' adds the ventricles. The tissue "
    "'brainstem' is the structure 'brain-stem'. Tissues are sums of structures, so never add the two kinds",
    "metric": "nrmse, psnr (dB), ssim, lpips, dice, surface_distance_mm or hausdorff95_mm",
    "value": "The metric against the high-field scan; n/a if there is none",
    "volume_ml": "The region's voxel count for unet, and otherwise the sum of its probability",
    "left_out_because": "Why summaries and tests leave this row out; n/a if they use it",
    "status": "done, flagged, incomplete, stale (an input has changed or cannot be read), failed, skipped, "
    "or missing (not processed yet)",
    "flags": "The codes of the scan's QC flags",
    "outlying": "Measures over 3.5 robust SDs from the study's trend with age",
    "message": "The problems and flags in words",
    "partner": "The high-field reference scan",
    "gap_days": "Time between the two scans",
    "template_fit": "Correlation of local structure with the atlas",
    "pair_fit": "Correlation of sulcal detail with the high-field scan",
    "mismatch": "Largest local difference between the network's result and the acquired scan, as a fraction",
    "noise": "SD of the noise in the background, as a fraction of the brain's median",
    "sharpness": "Steepness and sparseness of the scan's edges; motion lowers it",
    "ghosting": "Signal in the background near the head, as a fraction of the brain's median",
    "by": "How the children are divided: all, group or age",
    "level": "The group or age bin",
    "children": "Number of children",
    "mean": "Mean over children, each child's scans being averaged first",
    "sd": "Sample standard deviation over children",
    "ci_low": "Lower end of Student's 95 % confidence interval; n/a if there are too few children",
    "ci_high": "Upper end of Student's 95 % confidence interval",
    "test": "Wilcoxon signed-rank between methods, or Mann-Whitney U between groups",
    "first": "The first method or group; n/a in a test of all groups at once",
    "second": "The second method or group",
    "difference": "Mean of the second, minus that of the first",
    "p": "Two-sided, and not corrected for multiple comparisons",
    "concordance": "Lin's concordance correlation with the high-field volume",
    "bias": "Mean volume minus the high-field volume",
    "limit_low": "Lower Bland-Altman limit of agreement",
    "limit_high": "Upper Bland-Altman limit of agreement",
    "split": "train, validation or test",
    "rating": "pass or fail, from qc_ratings.tsv; n/a if there is none, or it has lapsed",
    "sex": "F, M or O; any other code is as the dataset has it",
    "site": "The site column, or else the sidecar's InstitutionName",
    "scanner_model": "The sidecar's ManufacturersModelName",
    "scanner_serial_number": "The sidecar's DeviceSerialNumber",
    "software_version": "The sidecar's SoftwareVersions",
    "run_count": "Number of runs from which this one was chosen",
    "plane_count": "Number of fused planes",
    "is_fast": "Whether the protocol is a Fast one",
    "median_low_ml": "Lower end of the median's 95 % confidence interval",
    "median_high_ml": "Upper end of the median's 95 % confidence interval",
    "ml_per_month": "Slope of the median",
    "difference_percent": "By how much the second group's volume exceeds the first's, at the same age and sex",
    "low_percent": "Lower end of its 95 % confidence interval",
    "high_percent": "Upper end of its 95 % confidence interval",
    "p_holm": "p after Holm's correction, among the tests of all groups or among those of pairs",
    "note": "Why there is no test, or which groups it omits",
    **{
        name: f"Centile {centile} of the study"
        for centile, name in zip(CENTILES, CENTILE_COLUMNS, strict=True)
    },
    **{
        get_volume_column(region, suffix): f"{title} of {region}{_DEFINITIONS.get(region, '')}"
        for region in SESSION_REGIONS
        for suffix, title in (("ml", "Volume"), ("z", "Z-score for age, within the study,"))
    },
}
_UNITS = {
    **{name: "mL" for name in _COLUMNS if name.endswith("_ml")},
    **dict.fromkeys(("bias", "limit_low", "limit_high"), "mL"),
    **dict.fromkeys(("age_months", "chronological_age_months", "corrected_age_months"), "month"),
    "gap_days": "day",
}
_USER_COLUMN_DESCRIPTION = "Copied from the dataset's tables"


def write_described_table(path: Path, table: pd.DataFrame) -> None:
    """Write `table` to the TSV file `path`, with a JSON data dictionary beside it."""
    columns = list(table.columns)
    write_columns(
        path, {name: table[name].to_numpy(object, na_value=None).tolist() for name in columns}
    )
    write_json(
        path.with_suffix(".json"),
        {
            name: {"Description": _COLUMNS.get(name, _USER_COLUMN_DESCRIPTION)}
            | ({"Units": _UNITS[name]} if name in _UNITS else {})
            for name in columns
        },
    )
