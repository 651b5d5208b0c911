"""Time and peak memory of whole commands, against release 0.1.0 from this clone's history.

python benchmarks/commands.py [CASE ...] [--scans N]

The first scan is the real Hyperfine adult if GAMBAS_TEST_DATA is set; all others are simulated.
The published set has seeded weights here. Their labels are noise, so a run may exit with code 65.
"""

import argparse
import io
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np
from standard import get_data_path
from synthetic_inputs import simulate_infant_scan, write_published_weights
from timing import GAMBAS_TOOLS, measure_command

from gambas_app.anatomy.atlas import load_atlas_label_map
from gambas_app.imaging.loading import save_volume
from gambas_app.imaging.volume import Volume
from gambas_app.simulation.study import write_study

RELEASE_COMMIT = "079f2c2"
VERSIONS = ("release", "current")
# Subject 01 is the adult, 02 has the only reference scan, and 03 is the single infant.
FIRST_AGES_MONTHS, FURTHER_AGES_MONTHS = (480, 6, 6), (0, 24, 3, 12, 1, 18, 9, 36)
INFANT_SCAN = "bids/sub-03/anat/sub-03_acq-axi_T2w.nii.gz"
PUBLISHED_MODEL = {
    "release": ["--model", "latest_net_G.pth"],
    "current": ["--model", "latest_net_G.pth", "--mamba-readout", "published"],
}
SYNTHSEG = ["--synthseg-weights", "synthseg_2.0.h5"]
API_LOOP = """
import sys, time, warnings, nibabel, gambas_app
warnings.simplefilter("ignore")
for _ in range(2):
    start_time = time.perf_counter()
    image = gambas_app.enhance(nibabel.load(sys.argv[1]), age_months=6)
    gambas_app.segment(image, age_months=6)
print(time.perf_counter() - start_time)
"""


def get_environment(version):
    """Return the environment in which Python imports `version` of the package."""
    root = Path("release").resolve() if version == "release" else Path(__file__).parents[1]
    return os.environ | {"PYTHONPATH": str(root)}


def run_version(version, *arguments, **options):
    """Return the seconds and GiB of a command of `version`; "{}" in `arguments` becomes `version`."""
    arguments = (str(argument).format(version) for argument in arguments)
    return measure_command(*arguments, environment=get_environment(version), **options)


def print_row(label, measurements, divisor=1):
    """Print `measurements`, the (seconds, GiB) of each version, with the seconds over `divisor`."""
    cells = [f"{seconds / divisor:.1f} s, {gb:.1f} GB" for seconds, gb in measurements]
    print(label, *cells, f"{measurements[0][0] / measurements[1][0]:.1f}", sep=" | ", flush=True)


def compare_versions(label, *arguments, divisor=1, **options):
    """Run a command in both versions, and print its row."""
    print_row(label, [run_version(each, *arguments, **options) for each in VERSIONS], divisor)


def write_inputs(scan_count):
    """Write the release, `scan_count` subjects, weights and a template to the current directory."""
    command = ["git", "-C", Path(__file__).parents[1], "archive", RELEASE_COMMIT, "gambas_app"]
    with tarfile.open(fileobj=io.BytesIO(subprocess.check_output(command))) as archive:
        archive.extractall("release", filter="data")
    ages = [*FIRST_AGES_MONTHS, *np.resize(FURTHER_AGES_MONTHS, scan_count - 3).tolist()]
    write_study(Path("bids"), [load_atlas_label_map()], ages)
    for path in list(Path("bids").glob("sub-*/anat/*3T*")):
        if not path.name.startswith("sub-02"):
            path.unlink()
    if "GAMBAS_TEST_DATA" in os.environ:
        shutil.copyfile(get_data_path("hyperfine/MS017_T2"), INFANT_SCAN.replace("03", "01"))
    write_published_weights(Path())
    save_volume(simulate_infant_scan(6), Path("template.nii.gz"))


def compile_kernels(has_published_set):
    """Fill both versions' Numba caches, with those of the published set if `has_published_set`."""
    noise = np.random.default_rng(0).random((64, 64, 64), np.float32)
    save_volume(Volume(noise, np.eye(4)), Path("noise.nii"))
    for version in VERSIONS:
        commands = [["enhance", "--as-is"]]
        if has_published_set:
            commands += [["enhance", "--as-is", *PUBLISHED_MODEL[version]]]
            commands += [["segment", "--fast", "--segmenter", "synthseg", *SYNTHSEG]]
        for index, command in enumerate(commands):
            paths = "noise.nii", f"noise-{version}{index}.nii"
            run_version(version, *command, *paths, program=GAMBAS_TOOLS, allowed=(0, 65))


def measure_tools(_):
    """Time `gambas-tools` and the API on a 6-month-old."""
    for name, source in (("enhance", INFANT_SCAN), ("segment", "enhance-{}.nii.gz")):
        arguments = name, source, name + "-{}.nii.gz", "--age-months", 6
        compare_versions(f"gambas-tools {name}", *arguments, program=GAMBAS_TOOLS)
    command = [sys.executable, "-c", API_LOOP, INFANT_SCAN]
    release, current = (
        float(subprocess.check_output(command, env=get_environment(each))) for each in VERSIONS
    )
    cells = f"{release:.1f} s", f"{current:.1f} s", f"{release / current:.1f}"
    print("API, a further `enhance` and `segment`", *cells, sep=" | ", flush=True)


def measure_study(scan_count):
    """Time the first of `scan_count` scans and then the rest, and compare a session's file sizes."""
    arguments = "bids", "study-{}", "participant"
    compare_versions("participant, one adult", *arguments, "--participant-label", "01")
    label = f"participant, each of {scan_count - 1} further scans"
    compare_versions(label, *arguments, divisor=scan_count - 1)
    compare_versions("participant, with nothing to do", *arguments)
    release, current = (
        sum(
            path.stat().st_size
            for path in Path(f"study-{version}").rglob("*")
            if path.is_file() and "sub-02" in str(path)
        )
        for version in VERSIONS
    )
    cells = f"{release / 1e6:.1f} MB", f"{current / 1e6:.1f} MB", f"{release / current:.1f}"
    print("derivatives of a paired 6-month-old", *cells, sep=" | ", flush=True)


def measure_published(_):
    """Time `participant` on a 6-month-old with GAMBAS and SynthSeg."""
    arguments = ["bids", "published-{}", "participant", "--participant-label", "03", *SYNTHSEG]
    arguments += ["--template", "template.nii.gz"]
    print_row(
        "participant, the published set",
        [run_version(v, *arguments, *PUBLISHED_MODEL[v], allowed=(0, 65)) for v in VERSIONS],
    )


CASES = {"tools": measure_tools, "study": measure_study, "published": measure_published}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=", ".join(CASES))
    parser.add_argument("--scans", type=int, default=20, help="in the study; at least 3")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        # Keep GAMBAS_HOME separate, or installed models would replace the starter set.
        os.environ["GAMBAS_HOME"] = str(Path(directory, "empty-home"))
        os.chdir(directory)
        write_inputs(arguments.scans)
        compile_kernels("published" in arguments.cases)
        print("work | 0.1.0 | now | ratio")
        for name in arguments.cases:
            CASES[name](arguments.scans)


if __name__ == "__main__":
    main()
