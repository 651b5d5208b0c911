"""The installed wheel, the container files and the cluster back ends."""

import json
import os
import runpy
import shlex
import shutil
import subprocess
import sys
import sysconfig
import threading
import tomllib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import boutiques
import pytest
from helpers import add_scan, run_program, write_ages, write_file
from packaging.requirements import Requirement

from gambas_app.cli import bids
from gambas_app.interfaces.devices import reserve_device

ROOT = Path(__file__).parents[1]
# As an ordinary user, to whom file modes apply, and with no network interface.
CONFINED = ["unshare", "--user", "--map-user=1000", "--map-group=1000", "--net"]


@pytest.fixture
def dataset(newborn, tmp_path):
    add_scan(tmp_path / "bids", "sub-01", volume=newborn[1]["axial"])
    write_ages(tmp_path / "bids", **{"01": 0})
    return tmp_path / "bids"


def test_wheel_runs_offline_and_read_only_as_ordinary_user(dataset, tmp_path):
    if not shutil.which("unshare") or subprocess.run([*CONFINED, "true"]).returncode:
        pytest.skip("user namespaces are not available")
    source, site, home = (tmp_path / name for name in ("source", "site", "home"))
    ignored = shutil.ignore_patterns(".*", "__pycache__", "build", "demo", "tests", "*.egg-info")
    shutil.copytree(ROOT, source, symlinks=True, ignore=ignored)
    offline = ["--no-deps", "--no-index", "--no-build-isolation"]
    assert not run_program("pip", "install", *offline, "--target", site, source).returncode
    home.mkdir()
    subprocess.run(["chmod", "-R", "a-w", site, home, dataset], check=True)
    # -S keeps the editable installation of this checkout off the import path.
    python = [*CONFINED, sys.executable, "-S", site / "bin/gambas-bids"]
    environment = {"HOME": home, "PYTHONPATH": f"{site}:{sysconfig.get_path('purelib')}"}
    environment["PATH"] = os.defpath
    try:
        for level in ("participant", "group"):
            process = subprocess.run(
                [*python, dataset, tmp_path / "out", level],
                env=environment,
                cwd=home,
                capture_output=True,
                text=True,
            )
            assert process.returncode == 0 and "Warning" not in process.stderr, process.stderr
    finally:
        subprocess.run(["chmod", "-R", "u+w", site, home, dataset], check=True)
    assert list(tmp_path.glob("out/sub-01/anat/*desc-starter_dseg.nii.gz"))
    assert (tmp_path / "out/group.html").exists()
    assert (site / "gambas_app/assets/recipes/gambas.toml").exists()


def test_descriptor_is_current_and_gives_valid_commands(tmp_path):
    script = runpy.run_path(str(ROOT / "scripts/write_descriptor.py"))
    path = str(script["DESCRIPTOR"])
    assert json.loads(Path(path).read_text()) == script["build_descriptor"](), "write it again"
    boutiques.validate(path)
    invocation = {
        "bids_dir": str(tmp_path),
        "output_dir": "/my out",
        "analysis_level": "participant",
        "participant_label": ["01", "02"],
        "nprocs": 4,
        "dry_run": True,
    }
    line = boutiques.execute("simulate", path, "-i", json.dumps(invocation)).shell_command
    arguments = bids.build_parser().parse_args(shlex.split(line)[1:])
    assert arguments.output_dir == Path("/my out") and arguments.participant_label == ["01", "02"]
    assert arguments.nprocs == 4 and arguments.dry_run


def test_every_dependency_is_pinned_within_its_range():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    lines = (ROOT / "containers/constraints.txt").read_text().splitlines()
    pins = dict(line.split("==") for line in lines if not line.startswith("#"))
    for requirement in map(
        Requirement, (*project["dependencies"], *project["optional-dependencies"]["cuda"])
    ):
        if requirement.name != "cuda-toolkit":  # which PyTorch pins
            assert pins[requirement.name] in requirement.specifier


def test_nodes_use_all_gpus_and_never_share_one(tmp_path):
    barrier, reserved = threading.Barrier(2, timeout=30), []

    def run_node(_):
        with reserve_device(("cuda:0", "cuda:1"), tmp_path) as device:
            assert device not in reserved
            reserved.append(device)
            barrier.wait()
            reserved.remove(device)
            return device

    with ThreadPoolExecutor(2) as pool:
        assert sorted(pool.map(run_node, range(4))) == ["cuda:0", "cuda:0", "cuda:1", "cuda:1"]


def write_mock_slurm(directory, job_command):
    """Write an sbatch that logs its arguments and runs `job_command`. Return its environment."""
    sbatch = f'#!/bin/bash\necho "$@" >>{directory}/sbatch.log\n{job_command}\necho Submitted batch job $$\n'
    write_file(directory / "bin/sbatch", sbatch).chmod(0o755)
    write_file(directory / "bin/squeue", "#!/bin/sh\n").chmod(0o755)
    environment = {key: value for key, value in os.environ.items() if key != "LOGNAME"}
    return environment | {"PATH": f"{directory / 'bin'}:{os.environ['PATH']}"}


@pytest.mark.parametrize(
    ("job_command", "exit_status", "message"),
    [('bash "${@: -1}" >/dev/null', 0, "1 done"), ("true", 65, "ended without a result")],
)
def test_slurm_plugin_runs_on_mock_scheduler(
    dataset, tiny_model, tmp_path, job_command, exit_status, message
):
    content = '{"sbatch_args": "--partition short", "job_finished_timeout": 1}'
    plugin_args = write_file(tmp_path / "slurm.json", content)
    process = run_program(
        "gambas-bids",
        *(dataset, tmp_path / "out", "participant", "--model", tiny_model, "--segmenter", "none"),
        *("--plugin", "SLURM", "--plugin-args", plugin_args),
        env=write_mock_slurm(tmp_path, job_command),
    )
    assert process.returncode == exit_status and message in process.stderr, process.stderr
    assert "Traceback" not in process.stderr
    assert (
        (tmp_path / "sbatch.log")
        .read_text()
        .startswith("--partition short --cpus-per-task=1 --mem=2G")
    )


def test_submit_study_gives_each_level_its_own_options(dataset, tmp_path):
    options = "--model starter --session-label a b --group-by arm --output-spaces aligned orig --age-unit=days"
    command = [ROOT / "workflows/submit_study.sh", dataset, tmp_path / "out", *options.split()]
    subprocess.run(command, env=write_mock_slurm(tmp_path, ""), check=True)
    participant, group = (tmp_path / "sbatch.log").read_text().splitlines()
    assert participant.endswith(f"/out {options.replace('--group-by arm ', '')}")
    assert group.endswith("/out --session-label a b --group-by arm --age-unit=days")


@pytest.mark.parametrize("flags", [["SLURMGraph"], ["Nothing"], ["SLURM", "-w", "my work"]])
def test_unusable_plugin_is_refused(dataset, tmp_path, monkeypatch, flags):
    monkeypatch.chdir(tmp_path)
    assert bids.main([str(dataset), "out", "participant", "--plugin", *flags]) == 64
    assert not (tmp_path / "out/sub-01").exists()
