"""What the workflow adds to its nodes' own work, and how long training waits for data.

python benchmarks/overhead.py [participant] [training]
"""

import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np
import torch

from gambas_app.anatomy.atlas import load_atlas_label_map
from gambas_app.resources import get_allocated_cores
from gambas_app.simulation.study import write_study
from gambas_app.training.datasets import PatchDataset
from gambas_app.training.initialization import create_initial_generator
from gambas_app.training.loop import TrainingRun
from gambas_app.training.recipe import load_recipe
from gambas_app.training.simulated import Simulator
from gambas_app.training.trainer import Trainer

SCAN_COUNT = 8
# The real command, whose workers also log the time inside each interface.
TIMED_WORKER = """
import os, time
from gambas_app.interfaces.base import BaseStepInterface

run_interface = BaseStepInterface._run_interface

def run_timed(interface, runtime):
    start_time = time.perf_counter()
    runtime = run_interface(interface, runtime)
    with open(os.environ["NODE_TIMES"], "a") as file:
        print(type(interface).__name__, time.perf_counter() - start_time, file=file)
    return runtime

BaseStepInterface._run_interface = run_timed
"""
TIMED_COMMAND = """
from gambas_app.cli import bids
from gambas_app.workflows import runner
runner._PRELOADED_MODULES.append("timed_worker")
raise SystemExit(bids.main())
"""


def measure_participant(directory):
    """Print the core-seconds of whole runs in `directory`, beside those inside their interfaces."""
    (directory / "timed_worker.py").write_text(TIMED_WORKER)
    write_study(directory / "bids", [load_atlas_label_map()], np.linspace(6, 0, SCAN_COUNT))
    for reference in sorted(directory.glob("bids/sub-*/anat/*3T*"))[4:]:  # two subjects keep theirs
        reference.unlink()
    for scan_count, core_count in ((1, 1), (SCAN_COUNT, get_allocated_cores())):
        log_path = directory / f"times{scan_count}"
        command = [sys.executable, "-c", TIMED_COMMAND, "bids", f"out{scan_count}", "participant"]
        command += ["--nprocs", str(core_count), "--omp-nthreads", "1", "--participant-label"]
        command += [f"{index + 1:02}" for index in range(scan_count)]
        start_time = time.perf_counter()
        environment = os.environ | {"NODE_TIMES": str(log_path), "OPENBLAS_NUM_THREADS": "1"}
        subprocess.run(
            command, cwd=directory, env=environment, stderr=subprocess.DEVNULL, check=True
        )
        total_seconds, node_seconds = (time.perf_counter() - start_time) * core_count, Counter()
        for name, seconds in map(str.split, log_path.read_text().splitlines()):
            node_seconds[name] += float(seconds)
        print(
            f"{scan_count} scans: {total_seconds:.0f} core-seconds, {node_seconds.total():.0f} in "
            f"interfaces, {total_seconds / node_seconds.total() - 1:+.0%}"
        )
        print(
            "  in all:",
            *(f"{name} {seconds:.1f} s" for name, seconds in node_seconds.items()),
            flush=True,
        )


def measure_training(directory):
    """Print the fraction of a step that waits for data, with files in `directory`.

    The starter's recipe is the hardest case: its steps are quick, and every patch is simulated.
    """
    pair_path = directory / "pair.npy"
    np.save(pair_path, np.random.default_rng(0).random((2, 160, 192, 160), np.float32))
    simulated = load_recipe("starter").with_overrides(
        {"schedule": {"epochs": 1, "steps_per_epoch": 300}}
    )
    paired = load_recipe("gambas").with_overrides(
        {
            "generator": {"width": 8},
            "schedule": {"epochs": 1, "steps_per_epoch": 30, "patch_size": 64},
        }
    )
    datasets = {
        "simulated": PatchDataset(simulated, [], Simulator(simulated, [load_atlas_label_map()])),
        "from pairs": PatchDataset(paired, [pair_path], None),
    }
    for name, dataset in datasets.items():
        generator = create_initial_generator(dataset.recipe, None)
        trainer, reports = Trainer(generator, dataset.recipe, torch.device("cpu")), []
        TrainingRun(trainer, dataset, lambda _: 0, directory / name, {}).run_steps(reports.append)
        steady = reports[len(reports) // 3 :]  # the first blocks are made only once
        waiting, seconds = np.mean(
            [(report.waiting_seconds, report.seconds) for report in steady], 0
        )
        print(
            f"training, {name}: {seconds:.2f} s a step, {waiting / seconds:.1%} waiting", flush=True
        )


if __name__ == "__main__":
    for case in sys.argv[1:] or ("participant", "training"):
        with tempfile.TemporaryDirectory() as temporary:
            {"participant": measure_participant, "training": measure_training}[case](
                Path(temporary)
            )
