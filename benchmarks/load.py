"""Large studies, concurrent jobs and killed runs, all with simulated scans.

python benchmarks/load.py [planning] [faults]
"""

import hashlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import nibabel
import numpy as np
from timing import GAMBAS_BIDS, measure_command

from gambas_app.anatomy.atlas import load_atlas_label_map
from gambas_app.files import PARTIAL_PREFIX, write_json
from gambas_app.simulation.study import write_study

JOB_COUNT, KILL_COUNT = 8, 20


def write_blank_study(root, session_count):
    """Write `session_count` sessions of blank scans into `root`: three low-field planes and a 3 T scan."""
    spacings = {"axi": (2, 2, 5), "cor": (2, 5, 2), "sag": (5, 2, 2), "3T": (1, 1, 1)}
    root.mkdir()
    for name, spacing in spacings.items():
        data = np.zeros([120 // size for size in spacing], np.uint8)
        nibabel.save(nibabel.Nifti1Image(data, np.diag([*spacing, 1])), root / f".{name}.nii.gz")
        write_json(root / f".{name}.json", {"MagneticFieldStrength": 3 if name == "3T" else 0.064})
    subjects = [f"sub-{index}" for index in range(session_count // 2)]
    for subject in subjects:
        for session in ("ses-a", "ses-b"):
            directory = root / subject / session / "anat"
            directory.mkdir(parents=True)
            for name in spacings:
                for extension in (".nii.gz", ".json"):
                    copy = directory / f"{subject}_{session}_acq-{name}_T2w{extension}"
                    shutil.copyfile(root / f".{name}{extension}", copy)
        (root / subject / f"{subject}_sessions.tsv").write_text(
            "session_id\tage_months\nses-a\t3\nses-b\t6\n"
        )
    rows = "".join(f"{subject}\tA\n" for subject in subjects)
    (root / "participants.tsv").write_text(f"participant_id\tsite\n{rows}")


def measure_planning(directory):
    """Print the cost of `--dry-run` on large studies in `directory`."""
    for session_count in (400, 4000):
        write_blank_study(root := directory / f"study{session_count}", session_count)
        for scope, options in (("all", []), ("one subject", ["--participant-label", "7"])):
            seconds, memory_gb = measure_command(
                root, directory / "none", "participant", "--dry-run", *options
            )
            print(
                f"{session_count} sessions, {scope}: {seconds:.1f} s, {memory_gb:.2f} GB",
                flush=True,
            )


def hash_directory(directory):
    """Return the SHA-256 of every file in `directory` but the locks, by relative path."""
    paths = (path for path in directory.rglob("*") if path.is_file() and path.suffix != ".lock")
    return {
        path.relative_to(directory): hashlib.sha256(path.read_bytes()).hexdigest() for path in paths
    }


def measure_size_mb(directory):
    """Return the disk usage of `directory`."""
    listing = subprocess.run(["du", "-sk", directory], capture_output=True, text=True).stdout
    return round(int(listing.split()[0]) / 1024, 1)


def measure_faults(directory):
    """Compare concurrent runs, and killed ones, with an uninterrupted run in `directory`."""
    dataset, output_directory, work_directory = (
        directory / "bids",
        directory / "out",
        directory / "work",
    )
    write_study(dataset, [load_atlas_label_map()], [0, 0.5, 1, 2])
    input_hashes = hash_directory(dataset)
    work_directory.mkdir()
    command = [GAMBAS_BIDS, dataset, output_directory, "participant", "-w", work_directory]

    def start_run(*options):
        return subprocess.Popen([*command, *options], stderr=subprocess.DEVNULL, process_group=0)

    start_time, process, peak_sizes = time.monotonic(), start_run(), {}
    while process.poll() is None:
        finished_count = len(list(output_directory.glob("sub-*/records/*/result.json")))
        peak_sizes[finished_count] = max(
            peak_sizes.get(finished_count, 0), measure_size_mb(work_directory)
        )
        time.sleep(0.5)
    seconds, expected = time.monotonic() - start_time, hash_directory(output_directory)
    print(
        f"work directory in MB, by finished scans: {peak_sizes}; at the end {measure_size_mb(work_directory)}",
        flush=True,
    )

    def compare_outputs(case):
        actual = hash_directory(output_directory)
        differing = [
            path for path in actual.keys() | expected if actual.get(path) != expected.get(path)
        ]
        partial_count = sum(path.name.startswith(PARTIAL_PREFIX) for path in differing)
        print(
            f"{case}: {len(differing)} of {len(expected)} files differ ({partial_count} partial)",
            *differing,
            flush=True,
        )

    shutil.rmtree(output_directory)
    # Two jobs for each subject, so every scan is also started twice.
    jobs = [start_run("--participant-label", f"{index % 4 + 1:02}") for index in range(JOB_COUNT)]
    compare_outputs(f"{JOB_COUNT} concurrent jobs, exit statuses {[job.wait() for job in jobs]}")

    shutil.rmtree(output_directory)
    rng, kill_count = np.random.default_rng(0), 0
    while kill_count < KILL_COUNT:
        process = start_run()
        with suppress(subprocess.TimeoutExpired):
            process.wait(rng.uniform(0, seconds / 4))
        if process.returncode is None:
            os.killpg(process.pid, rng.choice([signal.SIGKILL, signal.SIGTERM]))
            process.wait()
            kill_count += 1
        else:
            compare_outputs(f"{kill_count} kills, exit status {process.returncode}")
            shutil.rmtree(output_directory)
    compare_outputs(f"{KILL_COUNT} kills, exit status {start_run().wait()}")
    print(
        f"work directory: {measure_size_mb(work_directory)} MB; input unchanged: {hash_directory(dataset) == input_hashes}"
    )


if __name__ == "__main__":
    for case in sys.argv[1:] or ("planning", "faults"):
        with tempfile.TemporaryDirectory() as temporary:
            {"planning": measure_planning, "faults": measure_faults}[case](Path(temporary))
