"""Cluster plugins, allocations and Slurm scripts, on mock schedulers."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
from fake_steps import add_noise_scan
from helpers import write_ages, write_file
from nipype.pipeline import plugins
from nipype.pipeline.plugins import base as plugin_base
from studies import Study

from gambas_app import resources
from gambas_app.cli import bids
from gambas_app.interfaces.scan import Enhance
from gambas_app.workflows.cluster import SlurmPlugin

SCRIPTS = Path(__file__).parents[1] / "workflows"


class MockSlurm:
    """Runs each job in this process, and keeps its sbatch options in `options`, by node name."""

    def __init__(self, monkeypatch):
        self.options, self.elapsed_seconds = {}, 0
        self.result_delay_seconds = 0  # until the submitting host sees the enhance node's result
        self._visible_times = {}
        glob = plugin_base.glob

        def submit_job(plugin, _script, node):
            self.options[node.name] = (
                f"{plugin._sbatch_args or ''} {node.plugin_args['sbatch_args']}"
            )
            node.run()
            job_id = len(self._visible_times) + 1
            plugin._pending[job_id] = node.output_dir()
            delay = self.result_delay_seconds if node.name == "enhance" else 0
            self._visible_times[node.output_dir()] = self.elapsed_seconds + delay
            return job_id

        def list_visible_files(pattern):
            is_visible = self.elapsed_seconds >= self._visible_times[str(Path(pattern).parent)]
            return glob(pattern) if is_visible else []

        def advance_clock(seconds):
            self.elapsed_seconds += seconds

        monkeypatch.setattr(plugins.SLURMPlugin, "_submit_batchtask", submit_job)
        monkeypatch.setattr(plugins.SLURMPlugin, "_is_pending", lambda *_: False)
        monkeypatch.setattr(plugin_base, "glob", list_visible_files)
        monkeypatch.setattr(plugin_base, "sleep", advance_clock)
        monkeypatch.setattr(plugin_base, "time", lambda: self.elapsed_seconds)


@pytest.fixture
def slurm(monkeypatch, fake_steps):
    return MockSlurm(monkeypatch)


@pytest.fixture
def study(tmp_path):
    study = Study(tmp_path)
    add_noise_scan(study.dataset, "sub-01")
    write_ages(study.dataset, **{"01": 6})
    return study


def run_on_slurm(study, model, *options, **plugin_args):
    path = write_file(study.root / "slurm.json", json.dumps(plugin_args))
    options = (*options, "--plugin", "SLURM", "--plugin-args", path)
    return study.run_level("participant", "--model", model, "--segmenter", "none", *options)


@pytest.mark.parametrize(
    ("plugin_args", "environment", "expected"),
    [
        ({}, {}, "--cpus-per-task=2 --mem=3G --gpus=1"),
        ({"sbatch_args": "-p big-cpu --mem-bind=local"}, {}, "--cpus-per-task=2 --mem=3G --gpus=1"),
        ({"sbatch_args": "--mem=32G"}, {}, "--cpus-per-task=2 --gpus=1"),
        ({"sbatch_args": "-p short --mem 32G -c4"}, {}, "--gpus=1"),
        ({"sbatch_args": "--mem-per-cpu=8G --gres=gpu:a100:1"}, {}, "--cpus-per-task=2"),
        ({"sbatch_args": "--cpus-per-task 8 --gres=tmp:9G"}, {}, "--mem=3G --gpus=1"),
        (
            {"template": "#!/bin/bash\n#SBATCH --mem=9G\n#SBATCH -G 1\nsh -c :"},
            {},
            "--cpus-per-task=2",
        ),
        ({}, {"SBATCH_MEM_PER_NODE": "9G"}, "--cpus-per-task=2 --gpus=1"),
    ],
)
def test_slurm_job_omits_resources_that_user_requests(
    monkeypatch, plugin_args, environment, expected
):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(plugins.SLURMPlugin, "_submit_batchtask", lambda *_: 1)
    node = SimpleNamespace(n_procs=2, mem_gb=1.8, inputs=Enhance(devices=["cuda"]).inputs)
    SlurmPlugin(plugin_args=plugin_args)._submit_batchtask("job.sh", node)
    assert node.plugin_args == {"sbatch_args": expected}


def test_result_that_nfs_shows_after_one_minute_is_used(study, slurm, tiny_model):
    slurm.result_delay_seconds = 65
    assert run_on_slurm(study, tiny_model, sbatch_args="--mem=32G") == 0
    assert slurm.elapsed_seconds >= 65 and study.read_results()["sub-01"].has_images
    assert slurm.options["enhance"] == "--mem=32G --cpus-per-task=2"


@pytest.mark.parametrize(("timeout", "exit_status"), [(5, 65), (0, 64), ("long", 64)])
def test_plugin_args_set_result_timeout(study, slurm, tiny_model, capsys, timeout, exit_status):
    slurm.result_delay_seconds = 65
    assert run_on_slurm(study, tiny_model, job_finished_timeout=timeout) == exit_status
    assert "job_finished_timeout" in "".join(capsys.readouterr().err.split())


@pytest.mark.parametrize(
    ("device", "expected_device", "gpu_nodes"), [("cuda", "cuda", ["enhance"]), ("auto", "cpu", [])]
)
def test_cluster_jobs_use_requested_device(
    study, slurm, tiny_model, monkeypatch, device, expected_device, gpu_nodes
):
    devices = []
    monkeypatch.setattr(
        "gambas_app.enhancement.enhancer.Enhancer.load", lambda *each: devices.append(each[-1])
    )
    monkeypatch.setattr("torch.cuda.device_count", lambda: 0)  # on the submitting host
    assert run_on_slurm(study, tiny_model, "--device", device) == 0
    assert devices == [expected_device]
    assert [name for name, options in slurm.options.items() if "--gpus=1" in options] == gpu_nodes


@pytest.mark.parametrize("device", ["cuda:1", "mps", "gpu"])
def test_cluster_plugin_refuses_device_that_scheduler_cannot_assign(study, capsys, device):
    assert study.run_level("participant", "--plugin", "PBS", "--device", device, "--dry-run") == 64
    assert f"--device {device}: with --plugin PBS" in capsys.readouterr().err


@pytest.fixture
def large_node(monkeypatch, tmp_path):
    """A 64-core machine whose cgroup files are under the returned directory."""
    monkeypatch.setattr(os, "process_cpu_count", lambda: 64)
    monkeypatch.setattr(resources, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(resources, "_CGROUP_MEMBERSHIP", tmp_path / "membership")
    for name in resources._CORE_COUNT_VARIABLES:
        monkeypatch.delenv(name, raising=False)
    return tmp_path


@pytest.mark.parametrize(
    "name", ["NCPUS", "PBS_NUM_PPN", "LSB_DJOB_NUMPROC", "NSLOTS", "SLURM_CPUS_ON_NODE"]
)
def test_scheduler_variable_limits_cores(large_node, monkeypatch, name):
    monkeypatch.setenv(name, "6")
    assert resources.get_allocated_cores() == 6


@pytest.mark.parametrize(
    ("directory", "quota", "expected"),
    [("cpu,cpuacct/jobs/7", 200_000, 4), ("cpu/jobs", 125_000, 3), ("cpu", -1, 64)],
)
def test_cgroup_v1_quota_limits_cores(large_node, directory, quota, expected):
    write_file(large_node / "membership", "5:memory:/jobs/7\n3:cpu,cpuacct:/jobs/7\n")
    write_file(large_node / directory / "cpu.cfs_quota_us", f"{quota}\n")
    write_file(large_node / directory / "cpu.cfs_period_us", "50000\n")
    assert resources.get_allocated_cores() == expected


def write_mock_commands(directory, **scripts):
    """Write each of `scripts` as a command. Return an environment with those, and no torchrun."""
    for name, script in scripts.items():
        write_file(directory / "bin" / name, f"#!/bin/bash\n{script}\n").chmod(0o755)
    return {"PATH": f"{directory / 'bin'}:{os.defpath}"}


@pytest.mark.parametrize(
    ("subject_count", "variables", "expected_sizes"),
    [(1000, {}, [1000]), (2001, {}, [1000, 1000, 1]), (5, {"ARRAY_SIZE": "3"}, [3, 2])],
)
def test_submit_study_splits_subjects_into_arrays(
    tmp_path, subject_count, variables, expected_sizes
):
    subjects = [f"sub-{index:04}" for index in range(subject_count)]
    for subject in subjects:
        (tmp_path / "bids" / subject).mkdir(parents=True)
    log = tmp_path / "sbatch.log"
    sbatch = f'echo "$@" >>{log}; echo "$(wc -l <{log});cluster"'
    subprocess.run(
        [SCRIPTS / "submit_study.sh", tmp_path / "bids", tmp_path / "out"],
        env=write_mock_commands(tmp_path, sbatch=sbatch) | variables,
        check=True,
    )
    *arrays, group = (line.split() for line in log.read_text().splitlines())
    assert [array[1] for array in arrays] == [f"--array=1-{size}" for size in expected_sizes]
    assert [name for array in arrays for name in Path(array[-3]).read_text().split()] == subjects
    job_ids = [str(index + 1) for index in range(len(arrays))]
    assert group[0].split(":") == ["--dependency=afterany", *job_ids]


def wait_until(condition, timeout_seconds=60):
    deadline = time.monotonic() + timeout_seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_train_script_needs_only_wrapper_and_requeues_after_checkpoint(tmp_path):
    log = write_file(tmp_path / "log", "")
    wrapper = f"""trap 'echo saved >>{log}; exit 143' TERM
        sleep 0.2; echo "$@" >>{log}; for _ in {{1..600}}; do sleep 0.05; done"""
    commands = {"gambas-bids": wrapper, "scontrol": f'echo "$@" >>{log}'}
    variables = {"SLURM_GPUS_ON_NODE": "4", "SLURM_JOB_ID": "7"}
    with subprocess.Popen(
        ["bash", SCRIPTS / "train.sbatch", "bids", "out", "--epochs", "3"],
        env=write_mock_commands(tmp_path, **commands) | variables,
    ) as job:
        wait_until(log.read_text)
        job.send_signal(signal.SIGUSR1)
    expected = ["bids out train --ranks 4 --epochs 3", "saved", "requeue 7"]
    assert log.read_text().splitlines() == expected


@pytest.fixture
def mock_rank(tmp_path, monkeypatch):
    """The path of the script that `--ranks` runs in place of Python."""
    write_mock_commands(tmp_path, python=f". {tmp_path}/rank.sh")
    monkeypatch.setattr(sys, "executable", str(tmp_path / "bin/python"))
    numbers = (signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)
    handlers = {number: signal.getsignal(number) for number in numbers}
    yield tmp_path / "rank.sh"
    for number, handler in handlers.items():  # which torchrun replaces
        signal.signal(number, handler)


def test_ranks_receive_arguments_and_sigterm(mock_rank, tmp_path, capsys):
    # The second rank to start signals the launcher, which is this process.
    mock_rank.write_text(
        f"""trap 'echo saved $RANK >>{tmp_path}/log; exit 143' TERM
        echo "$RANK/$WORLD_SIZE ${{*:4}}" >>{tmp_path}/log
        mkdir {tmp_path}/first 2>/dev/null || {{ sleep 0.3; kill -TERM {os.getpid()}; }}
        for _ in {{1..600}}; do sleep 0.05; done"""
    )
    arguments = "bids out train --ranks 2 --nprocs 4"
    assert bids.main(arguments.split()) == 143
    assert "Stopped by SIGTERM" in capsys.readouterr().err
    expected = [f"0/2 {arguments}", f"1/2 {arguments}", "saved 0", "saved 1"]
    assert sorted((tmp_path / "log").read_text().splitlines()) == expected


@pytest.mark.parametrize(
    ("script", "exit_status"), [("exit 0", 0), ("exit 65", 65), ("kill -KILL $$", 1)]
)
def test_launcher_returns_exit_status_of_ranks(mock_rank, capsys, script, exit_status):
    mock_rank.write_text(script)
    assert bids.main(["bids", "out", "train", "--ranks", "2"]) == exit_status
    assert ("killed by SIGKILL" in capsys.readouterr().err) == (exit_status == 1)
