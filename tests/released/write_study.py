"""Write 0.1.0/study.tar.xz: a dataset with the output directory and template set made from it.

Run it under release 0.1.0 (commit 079f2c2), whose module names it imports:

    python tests/released/write_study.py EMPTY_DIRECTORY

The simulated head is scaled down and its background is zero, so that the images compress well.
"""

import json
import shutil
import sys
import tarfile
from pathlib import Path

import numpy as np
import torch
from scipy import ndimage

from gambas_app.anatomy.atlas import likeliest_head
from gambas_app.cli import bids
from gambas_app.imaging.loading import save_volume
from gambas_app.imaging.volume import bounding_box
from gambas_app.networks.architecture import Architecture
from gambas_app.networks.generator import Generator
from gambas_app.networks.model_info import ModelInfo
from gambas_app.networks.weights import save_generator
from gambas_app.simulation.study import simulate_session

SCALE = np.diag([0.66, 0.66, 0.66, 1])


def save_scan(dataset, name, volume, tesla):
    """Save `volume`, scaled down, masked and cropped, as the T2w scan `name` of `dataset`."""
    mask = ndimage.binary_fill_holes(volume.smoothed(3.0).data > 0.12 * volume.data.max())
    data = np.rint(volume.data * mask * 250 / volume.data.max()).astype(np.uint8)
    path = dataset / name.split("_")[0] / "anat" / f"{name}_T2w.nii.gz"
    save_volume(volume.with_data(data).cropped(bounding_box(mask, 1)).moved(SCALE), path)
    path.with_name(f"{name}_T2w.json").write_text(json.dumps({"MagneticFieldStrength": tesla}))
    return path


def save_identity_model(path):
    """Save a generator that returns its input."""
    architecture = Architecture(
        width=2, bottlenecks=1, mamba=(), stem=3, norm="none", padding="zeros", correction=True
    )
    info = ModelInfo(
        name="tiny",
        architecture=architecture,
        scaling="percentile",
        interpolation="linear",
        axis_order="RAS",
        age_range_months=(0, 36),
    )
    torch.manual_seed(0)
    save_generator(Generator(architecture).state_dict(), info, path)


def main():
    root = Path(sys.argv[1])
    dataset, high_field = root / "bids", root / "highfield"
    reference, planes = simulate_session(
        likeliest_head(), 0, ("axial", "coronal"), np.random.default_rng(1)
    )
    axial = save_scan(dataset, "sub-01_acq-axi", planes["axial"], 0.064)
    save_scan(dataset, "sub-01_acq-cor", planes["coronal"], 0.064)
    save_scan(dataset, "sub-01_acq-extra", planes["axial"], 0.064)
    truncated = save_scan(dataset, "sub-02", planes["axial"], 0.064)
    truncated.write_bytes(axial.read_bytes()[:5000])
    # Two equally near reference scans, so that only --pairs links one.
    chosen = save_scan(high_field, "sub-01_run-1", reference, 3)
    save_scan(high_field, "sub-01_run-2", reference, 3)
    (root / "other").mkdir()
    shutil.copy(chosen, root / "other/sub-01_T2w.nii.gz")
    for directory in (dataset, high_field):
        (directory / "participants.tsv").write_text("participant_id\tage\nsub-01\t6\nsub-02\t6\n")
    (dataset / "dataset_description.json").write_text('{"Name": "Small", "BIDSVersion": "1.10.0"}')
    (root / "pairs.tsv").write_text(f"low_field\thigh_field\n{axial.name}\t{chosen.name}\n")
    (root / "filter.json").write_text('{"t2w": {"acquisition": ["axi", "cor", null]}}')
    save_identity_model(root / "tiny.safetensors")

    commands = [
        f"{dataset} {root}/out participant --model {root}/tiny.safetensors --planes all "
        f"--age-unit days --high-field-dir {high_field} --pairs {root}/pairs.tsv "
        f"--bids-filter-file {root}/filter.json --compare other={root}/other",
        f"{dataset} {root}/out group",
        f"{high_field} {root}/template_out template --age-unit days",
    ]
    assert [bids.main(command.split()) for command in commands] == [65, 0, 0]
    with tarfile.open(Path(__file__).parent / "0.1.0/study.tar.xz", "w:xz", preset=9) as archive:
        for path in sorted(root.iterdir()):
            archive.add(path, path.name)


if __name__ == "__main__":
    main()
