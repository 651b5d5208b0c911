"""The paper's Table 2 for six real pairs of adults: 64 mT T2w against SynthSeg 1.0 on 3 T T1w.

GAMBAS_TEST_DATA=... python benchmarks/real_pairs.py DIRECTORY

`gambas-bids` writes its outputs to DIRECTORY, which gives the network's and SynthSeg's labels. The
atlas segmenter's step then runs on the same images, since a study has only one of our segmenters.
"""

import argparse
import json
import shutil
from collections import defaultdict
from pathlib import Path

import numpy as np
from label_scores import print_header, print_row, score_tissues
from standard import get_data_path

from gambas_app.bids.results import ENHANCED, HIGH_FIELD, UNENHANCED, list_result_files
from gambas_app.cli import bids
from gambas_app.derivatives.scan_records import get_image_step_name
from gambas_app.derivatives.store import DerivativeStore
from gambas_app.imaging.loading import load_volume
from gambas_app.imaging.volume import compute_fov_mask
from gambas_app.processing.geometry import ScanGeometry, parse_grid
from gambas_app.processing.segment import segment_image
from gambas_app.segmentation.selection import resolve_segmenter

DEVELOPMENT_SUBJECTS = ("0015", "0046")  # the only ones that may inform a choice
TEST_SUBJECTS = ("0047", "0048", "0064", "0066")
AGE_YEARS = 40  # not published; every adult gets the same template


def write_dataset(directory, subjects):
    """Copy the pairs of `subjects` into a BIDS dataset at `directory`."""
    for subject in subjects:
        for name, session, tesla in (("64mT_T2w", "low", 0.064), ("3T_T1w", "high", 3)):
            stem = f"sub-{subject}_ses-{session}_{name[-3:]}"
            anat = directory / f"sub-{subject}" / f"ses-{session}" / "anat"
            anat.mkdir(parents=True, exist_ok=True)
            source = get_data_path(f"paired_adults/sub-{subject}/{name}")
            shutil.copyfile(source, anat / f"{stem}.nii.gz")
            (anat / f"{stem}.json").write_text(json.dumps({"MagneticFieldStrength": tesla}))
    rows = "".join(f"sub-{subject}\t{12 * AGE_YEARS}\n" for subject in subjects)
    (directory / "participants.tsv").write_text(f"participant_id\tage_months\n{rows}")
    description = {"Name": "Paired adults", "BIDSVersion": "1.10.0"}
    (directory / "dataset_description.json").write_text(json.dumps(description))


def score_subject(output_directory, subject, relabel):
    """Yield ((segmenter, method), scores) in the shared field of view of the pair of `subject`."""
    (result_path,) = list_result_files(output_directory, subject)
    records = DerivativeStore(output_directory, result_path.parent).read_records()

    def load_image(step_name):
        return load_volume(output_directory / records[step_name].values["image"])

    geometry = ScanGeometry.from_json(records[get_image_step_name(UNENHANCED)].values)
    reference_grid = parse_grid(records[get_image_step_name(HIGH_FIELD)].values["source_grids"][0])
    fov_mask = geometry.make_fov_mask() & compute_fov_mask(reference_grid, geometry.grid)
    reference = load_image(f"segment-{HIGH_FIELD}").data[fov_mask]
    for method in (UNENHANCED, ENHANCED):
        labels = {
            "SynthSeg 1.0": load_image(f"segment-{method}-synthseg"),
            "unet": load_image(f"segment-{method}"),
        }
        for name in relabel:
            image = load_image(get_image_step_name(method))
            labels[name] = segment_image(image, resolve_segmenter(name), None, geometry.head).labels
        for name, each in labels.items():
            yield (name, method), score_tissues(each.data[fov_mask], reference)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--development", action="store_true", help="omit the four test pairs")
    parser.add_argument(
        "--relabel",
        nargs="*",
        choices=("unet", "atlas"),
        help="do not run gambas-bids again; label its images with these segmenters as they are now",
    )
    arguments = parser.parse_args()
    dataset, output_directory = arguments.directory / "bids", arguments.directory / "derivatives"
    splits = {"development": DEVELOPMENT_SUBJECTS} | (
        {} if arguments.development else {"test": TEST_SUBJECTS}
    )
    if arguments.relabel is None:
        write_dataset(dataset, np.concatenate(list(splits.values())))
        weights = get_data_path("synthseg/synthseg_1.0", ".h5")
        options = ["--model", "starter", "--template", "starter", "--synthseg-weights", weights]
        if status := bids.main(
            list(map(str, [dataset, output_directory, "participant", *options]))
        ):
            raise SystemExit(status)
    print_header("pairs", "segmenter", "image")
    for split, subjects in splits.items():
        scores = defaultdict(list)
        for subject in subjects:
            relabel = ["atlas"] if arguments.relabel is None else arguments.relabel
            for key, each in score_subject(output_directory, subject, relabel):
                scores[key].append(each)
        for key in sorted(scores, key=lambda key: key[0]):
            print_row((split, *key), scores[key])


if __name__ == "__main__":
    main()
