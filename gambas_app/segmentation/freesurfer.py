"""A wrapper for `mri_synthseg` in the user's FreeSurfer installation."""

import csv
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from gambas_app.anatomy.structures import STRUCTURES
from gambas_app.errors import DataError
from gambas_app.imaging.loading import load_volume, save_volume
from gambas_app.imaging.volume import Volume
from gambas_app.segmentation.result import Segmentation


def run_mri_synthseg(
    program: Path, image: Volume, *, fast: bool, threads: int, cpu: bool
) -> Segmentation:
    """Segment `image` with the `mri_synthseg` executable `program`.

    `fast`, `threads` and `cpu` set its options of the same names.
    """
    with tempfile.TemporaryDirectory(prefix="gambas-freesurfer-") as directory:
        input_path, labels_path, volumes_path = (
            Path(directory, name) for name in ("in.nii.gz", "seg.nii.gz", "vol.csv")
        )
        save_volume(image, input_path)
        command = [
            program,
            "--i",
            input_path,
            "--o",
            labels_path,
            "--vol",
            volumes_path,
            "--threads",
            threads,
        ]
        command += ["--cpu"] * cpu + ["--fast"] * fast
        process = subprocess.run(
            list(map(str, command)), capture_output=True, text=True, errors="replace"
        )
        if process.returncode or not (labels_path.exists() and volumes_path.exists()):
            output_tail = " ".join((process.stdout + process.stderr).split())[-300:]
            raise DataError(
                f"{program}: returned no labels (exit code {process.returncode}: {output_tail}). "
                "Check FreeSurfer, or use --segmenter synthseg."
            )
        labels = load_volume(labels_path)
        with volumes_path.open(encoding="utf-8") as file:
            row = next(csv.DictReader(file), {})
    if missing_names := [name for name in STRUCTURES.values() if name not in row]:
        raise DataError(
            f"{program}: reported no volume for {missing_names[0]}. Use FreeSurfer 7.3 or later."
        )
    structure_mm3 = {label: float(row[name]) for label, name in STRUCTURES.items()}
    return Segmentation(labels.with_data(labels.data.astype(np.int16)), structure_mm3)
