"""Simulation of a paired low-field and high-field study, written as a BIDS dataset."""

from collections.abc import Callable, Sequence
from datetime import datetime, timedelta
from pathlib import Path

import numpy as np

from gambas_app.anatomy.growth import get_relative_size
from gambas_app.anatomy.head import TissueMap
from gambas_app.bids.ages import DAYS_PER_MONTH
from gambas_app.bids.tables import write_table
from gambas_app.errors import UsageError
from gambas_app.files import read_json, write_json, write_text
from gambas_app.imaging.intensity import compute_robust_max
from gambas_app.imaging.loading import save_volume
from gambas_app.imaging.volume import Grid, Volume
from gambas_app.simulation.scanner import (
    FIELD_OF_VIEW_MM,
    Acquisition,
    apply_bias_field,
    apply_low_field_contrast,
    simulate_acquisition,
)
from gambas_app.simulation.subject import SubjectParameters, render_head

SIMULATOR = "gambas-bids simulator"
_VISIT_INTERVAL_MONTHS = 4
_START_TIME = datetime(1900, 1, 1, 9)
_ADULT_FOV_MM = np.array([200, 240, 210])
_HIGH_FIELD_NOISE = 0.01


def make_head_grid(age_months: float) -> Grid:
    """Return a 1 mm grid that contains a simulated head of `age_months`."""
    shape = np.rint(_ADULT_FOV_MM * get_relative_size(age_months)).astype(int)
    return Grid.from_center(np.zeros(3), tuple(shape.tolist()))


def simulate_session(
    source: TissueMap | Volume,
    age_months: float,
    planes: Sequence[str],
    rng: np.random.Generator,
    lesion_count: int = 0,
    subject_rng: np.random.Generator | None = None,
) -> tuple[Volume, dict[str, Volume]]:
    """Return a high-field scan, and a low-field scan for each of `planes`.

    A `TissueMap` as `source` is rendered at `age_months` with `lesion_count` lesions, and a head
    drawn from `subject_rng` if it is given. A `Volume` is a real high-field scan, whose anatomy is
    unchanged.
    """
    if isinstance(source, TissueMap):
        high_resolution = render_head(
            source,
            SubjectParameters.draw_typical(subject_rng or rng, age_months, lesion_count),
            make_head_grid(age_months),
        )[0]
        noise = (
            _HIGH_FIELD_NOISE
            * compute_robust_max(high_resolution.data)
            * rng.standard_normal((2, *high_resolution.grid.shape), np.float32)
        )
        high_field = high_resolution.with_data(
            np.hypot(apply_bias_field(high_resolution, rng, 0.02).data + noise[0], noise[1])
        )
    else:
        reoriented = source.reorient()
        high_resolution, high_field = (
            reoriented.resample_to(reoriented.grid.with_spacing(1.0), "cubic"),
            source,
        )
    low_field_image = apply_low_field_contrast(apply_bias_field(high_resolution, rng, 0.04), rng)
    base_acquisition = Acquisition.draw_typical(rng)
    return high_field, {
        plane: simulate_acquisition(
            low_field_image, base_acquisition.draw_repeat(rng, plane), FIELD_OF_VIEW_MM
        )
        for plane in planes
    }


def write_study(
    root: Path,
    sources: Sequence[TissueMap | Volume],
    ages_months: Sequence[float],
    *,
    planes: Sequence[str] = ("axial",),
    lesions: int = 0,
    visit_count: int = 1,
    seed: int = 0,
    progress: Callable[[int, int], None] | None = None,
) -> None:
    """Write one subject for each of `ages_months` to `root`, cycling through `sources`.

    `root` must be new or empty. Each subject has `lesions` lesions and one low-field scan for each
    of `planes`, at each of `visit_count` visits. Only the first visit has a high-field scan.
    `progress` receives the numbers of written and of all subjects.
    """
    if root.exists() and (not root.is_dir() or any(root.iterdir())):
        raise UsageError(f"{root}: exists and is not an empty directory. Use a new or empty one.")
    participants = []
    for index, age in enumerate(ages_months):
        subject, session_rows = f"sub-{index + 1:02}", []
        for visit in range(visit_count):
            visit_age = age + visit * _VISIT_INTERVAL_MONTHS
            high_field, low_field = simulate_session(
                sources[index % len(sources)],
                visit_age,
                planes,
                np.random.default_rng([seed, index, visit] if visit else [seed, index]),
                lesions,
                np.random.default_rng([seed, index]) if visit else None,
            )
            scans = {} if visit else {"acq-3T": (high_field, 3.0)}
            scans |= {f"acq-{plane[:3]}": (scan, 0.064) for plane, scan in low_field.items()}
            session = [f"ses-{visit + 1}"] if visit_count > 1 else []
            days = index + round(visit * _VISIT_INTERVAL_MONTHS * DAYS_PER_MONTH)
            _write_session(root, [subject, *session], scans, _START_TIME + timedelta(days))
            session_rows += [{"session_id": name, "age_months": visit_age} for name in session]
        if session_rows:
            path = root / subject / f"{subject}_sessions.tsv"
            write_table(path, ["session_id", "age_months"], session_rows)
        participants.append(
            {
                "participant_id": subject,
                "age": age,
                "sex": "FM"[index // 2 % 2],
                "site": "AB"[index % 2],
            }
        )
        if progress:
            progress(index + 1, len(ages_months))

    write_table(root / "participants.tsv", ["participant_id", "age", "sex", "site"], participants)
    write_json(
        root / "participants.json",
        {
            "age": {"Description": "Age at the scan", "Units": "month"},
            "site": {"Description": "A fictitious site"},
        },
    )
    write_text(
        root / "README", "Simulated scans, made by `gambas-tools simulate`. No one was scanned.\n"
    )
    description = {
        "Name": "Simulated paired study",
        "BIDSVersion": "1.10.0",
        "GeneratedBy": [{"Name": SIMULATOR}],
    }
    write_json(root / "dataset_description.json", description)


def _write_session(
    root: Path, entities: list[str], scans: dict[str, tuple[Volume, float]], start: datetime
) -> None:
    """Write `scans`, each with its field strength by `acq-` entity, under the `entities` of a session."""
    directory, prefix, rows = root.joinpath(*entities), "_".join(entities), []
    for index, (entity, (scan, tesla)) in enumerate(scans.items()):
        name = f"anat/{prefix}_{entity}_T2w"
        scaled = np.rint(scan.data * (2000 / compute_robust_max(scan.data)))
        save_volume(
            scan.with_data(np.clip(scaled, 0, 32767).astype(np.int16)), directory / f"{name}.nii.gz"
        )
        write_json(
            directory / f"{name}.json", {"MagneticFieldStrength": tesla, "Manufacturer": SIMULATOR}
        )
        time = start + timedelta(minutes=20 * index)
        rows.append({"filename": f"{name}.nii.gz", "acq_time": time.isoformat()})
    write_table(directory / f"{prefix}_scans.tsv", ["filename", "acq_time"], rows)


def is_simulated(root: Path) -> bool:
    """Return whether `write_study` created the BIDS dataset at `root`."""
    description = root / "dataset_description.json"
    return description.exists() and read_json(description).get("GeneratedBy") == [
        {"Name": SIMULATOR}
    ]
