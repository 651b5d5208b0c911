"""Write header-only BIDS datasets from compact descriptions, and plan them."""

import json

import nibabel
import numpy as np
from helpers import write_file

from gambas_app.bids.plan import make_plan
from gambas_app.config import Selection

AXIAL, CORONAL, SAGITTAL, FINE = (1.5, 1.5, 5), (1.5, 5, 1.5), (5, 1.5, 1.5), (1, 1, 1)


def write_dataset(root, files):
    """Write `files` under `root`, and return `root`.

    A scan's name maps to (sidecar or None, voxel size), a JSON file's path to a dict, and any other
    path to text in which "|" stands for a tab and ";" for a newline.
    """
    for name, content in files.items():
        if isinstance(content, dict):
            write_file(root / name, json.dumps(content))
        elif isinstance(content, str):
            write_file(root / name, content.replace("|", "\t").replace(";", "\n") + "\n")
        else:
            _write_scan(root, name, *content)
    return root


def _write_scan(root, name, sidecar, voxel_size):
    parents = [part for part in name.split("_") if part.startswith(("sub-", "ses-"))]
    directory = root.joinpath(*parents, "anat")
    directory.mkdir(parents=True, exist_ok=True)
    data = np.zeros([round(64 / size) + 1 for size in voxel_size], np.uint8)
    nibabel.save(nibabel.Nifti1Image(data, np.diag([*voxel_size, 1])), directory / f"{name}.nii.gz")
    if sidecar is not None:
        write_file(directory / f"{name}.json", json.dumps(sidecar))


def plan_dataset(root, files, **options):
    """Write `files` under `root`, and return their plan with the `Selection` `options`."""
    return make_plan(Selection(write_dataset(root, files), **options), all_planes=True)


def get_stem(scan):
    """Return the file name of `scan` without its extension, or None if `scan` is None."""
    return scan and scan.path.name.split(".")[0]
