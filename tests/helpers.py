"""Builders of small datasets and models, and other utilities for the tests."""

import hashlib
import json
import os
import subprocess
import sys
from pathlib import Path

import nibabel
import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

from gambas_app.imaging.loading import save_volume
from gambas_app.networks.architecture import Architecture
from gambas_app.networks.generator import Generator
from gambas_app.networks.model_info import ModelInfo
from gambas_app.networks.weights import save_generator

REFERENCE = Path(__file__).parent / "reference"
LOW, HIGH = {"MagneticFieldStrength": 0.064}, {"MagneticFieldStrength": 3}
SPACING = {
    "axial": (1.5, 1.5, 5),
    "coronal": (1.5, 5, 1.5),
    "sagittal": (5, 1.5, 1.5),
    "iso": (2.3,) * 3,
    "fine": (1, 1, 1),
}
TINY = Architecture(
    width=2,
    bottlenecks=1,
    mamba=(),
    stem=3,
    norm="none",
    leak=0.1,
    padding="zeros",
    skips=True,
    correction=True,
)


def get_public_data(name):
    """Return the path of `name` under GAMBAS_TEST_DATA, or skip the test if it is missing."""
    path = Path(os.environ.get("GAMBAS_TEST_DATA", "-"), name)
    if not path.exists():
        pytest.skip(f"{name} is not under GAMBAS_TEST_DATA")
    return path


def write_file(path, content):
    """Write `content` (str or bytes) to `path`, creating its parent directories. Return `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def add_scan(root, name, metadata=LOW, volume=None, plane="axial"):
    """Write `volume` and a `metadata` sidecar under `root`, and return the image's path.

    `name` holds the entities, as in "sub-01_ses-a_acq-axi". If `volume` is None, the image is all
    zeros, with the voxel size of `plane`.
    """
    directories = [part for part in name.split("_") if part.startswith(("sub-", "ses-"))]
    path = root.joinpath(*directories, "anat", f"{name}_T2w.nii.gz")
    write_file(path.with_name(f"{name}_T2w.json"), json.dumps(metadata))
    if volume is not None:
        save_volume(volume, path)
    else:
        shape = [round(64 / mm) + 1 for mm in SPACING[plane]]
        nibabel.save(
            nibabel.Nifti1Image(np.zeros(shape, np.uint8), np.diag([*SPACING[plane], 1])), path
        )
    return path


def write_ages(root, **ages_months):
    """Write participants.tsv under `root`, with `ages_months` keyed by subject label."""
    rows = "".join(f"sub-{subject}\t{age}\n" for subject, age in ages_months.items())
    write_file(root / "participants.tsv", f"participant_id\tage_months\n{rows}")


def save_identity_model(path, **overrides):
    """Save an identity network to `path`, with `overrides` applied to its `ModelInfo`."""
    torch.manual_seed(0)
    fields = {
        "name": "tiny",
        "scaling": "percentile",
        "interpolation": "linear",
        "axis_order": "RAS",
        "age_range_months": (0, 36),
    }
    save_generator(
        Generator(TINY).state_dict(), ModelInfo(architecture=TINY, **fields | overrides), path
    )
    return path


def build_command(program, *arguments):
    """Return the argv that runs this environment's `program` with `arguments`."""
    return [Path(sys.executable).with_name(program), *map(str, arguments)]


def run_program(program, *arguments, **options):
    """Run `program` with `arguments` and capture its output. `options` go to `subprocess.run`."""
    return subprocess.run(
        build_command(program, *arguments), capture_output=True, text=True, **options
    )


def hash_directory(directory, pattern="*"):
    """Return the SHA-256 of each file under `directory` that matches `pattern`, except lock files."""
    paths = (path for path in directory.rglob(pattern) if path.is_file() and path.suffix != ".lock")
    return {
        path.relative_to(directory): hashlib.sha256(path.read_bytes()).hexdigest() for path in paths
    }


def compute_pose_error(transform, center):
    """Return the displacement of `center` in mm, and the rotation in degrees, of a 4x4 `transform`."""
    transformed_center = transform[:3, :3] @ center + transform[:3, 3]
    return np.linalg.norm(transformed_center - center), np.degrees(
        Rotation.from_matrix(transform[:3, :3]).magnitude()
    )
