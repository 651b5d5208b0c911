"""`gambas-bids BIDS OUT train` and `template`, from the command line."""

import os
import signal
import subprocess
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import HIGH, add_scan, build_command, run_program, write_ages, write_file

from gambas_app.anatomy.atlas import load_atlas_label_map
from gambas_app.anatomy.registration import register_to_atlas, register_to_template
from gambas_app.anatomy.templates import resolve_templates
from gambas_app.anatomy.tissues import FREESURFER, Tissue
from gambas_app.bids.results import list_result_files, read_result
from gambas_app.cli import bids
from gambas_app.imaging.loading import load_volume, save_volume
from gambas_app.networks.model_info import read_model_info
from gambas_app.networks.weights import load_generator, save_generator
from gambas_app.simulation.study import write_study
from gambas_app.training.checkpoint import Checkpoint

MIN_PSNR_GAIN_DB = 0.2
RECIPE = """
[generator]
width = 4
bottlenecks = 1
mamba = [1]
stem = 3
norm = "none"
leak = 0.1
padding = "zeros"
skips = true
correction = true
[input]
scaling = "percentile"
interpolation = "cubic"
[loss]
l1 = 0
rmse = 100
adversarial = 0.1
discriminator_width = 2
pool = 3
[optimiser]
kind = "muon"
rate = 0.003
betas = [0.9, 0.99]
clip = 1
initial_sd = 0
[schedule]
epochs = 6
steps_per_epoch = 60
patch_size = 32
validate_every = 3
checkpoint_seconds = 0.3
precision = "float32"
"""
# One epoch of four steps, for tests that do not measure the model's quality.
SHORT_RECIPE = RECIPE.replace("epochs = 6", "epochs = 1").replace("epoch = 60", "epoch = 4")


class TrainedStudy(NamedTuple):
    bids_directory: Path
    output_directory: Path
    arguments: list
    stderr: str


@pytest.fixture(scope="module")
def trained_study(tmp_path_factory, newborn):
    """A finished run on three valid subjects and one whose low-field scan is noise."""
    directory = tmp_path_factory.mktemp("training")
    bids_directory, output_directory = directory / "bids", directory / "out"
    write_study(bids_directory, [load_atlas_label_map()], [0, 0.2, 0.4, 0])
    scan = newborn[1]["axial"]
    noise = np.random.default_rng(0).random(scan.grid.shape, "f4")
    add_scan(bids_directory, "sub-04_acq-axi", volume=scan.with_data(noise))
    recipe_path = write_file(directory / "recipe.toml", RECIPE)
    arguments = [
        bids_directory,
        output_directory,
        "train",
        "--omp-nthreads",
        1,
        "--config",
        recipe_path,
    ]
    result = run_program("gambas-bids", *arguments)
    assert result.returncode == 0, result.stderr
    # Every later run would otherwise try the invalid pair again.
    arguments += ["--participant-label", "01", "02", "03"]
    return TrainedStudy(bids_directory, output_directory, arguments, result.stderr)


def run_in_process(*arguments):
    return bids.main(list(map(str, arguments)))


def load_weights(output_directory, name):
    state = Checkpoint.load(output_directory / "training" / name / "checkpoint.pt").trainer_state
    return {network: state[network]["weights"] for network in state}


def test_train_writes_model_that_outperforms_interpolation(trained_study):
    run_directory = trained_study.output_directory / "training/trained"
    assert "Expected time" in trained_study.stderr and "left out: sub-04" in trained_study.stderr
    psnr = (
        pd.read_csv(run_directory / "test_metrics.tsv", sep="\t")
        .query("metric == 'psnr' and region == 'brain'")
        .set_index("method")
        .value
    )
    assert psnr["trained model"] > psnr["unenhanced"] + MIN_PSNR_GAIN_DB
    model_card = (trained_study.output_directory / "models/trained.md").read_text()
    assert "It beat the unenhanced input" in model_card
    assert list(run_directory.glob("tensorboard/events*"))
    assert (run_directory / "report.html").exists()


def test_model_recognizes_its_training_scans_under_other_ids(trained_study, tmp_path):
    bids_directory, output_directory, *_ = trained_study
    table = pd.read_csv(output_directory / "training/trained/split.tsv", sep="\t")
    subjects = table.set_index("split").participant_id
    for split in ("validation", "test"):
        write_file(
            tmp_path / f"bids/sub-{split}/anat/sub-{split}_T2w.nii.gz",
            next(bids_directory.glob(f"{subjects[split]}/anat/*axi_T2w.nii.gz")).read_bytes(),
        )
    model_path = output_directory / "models/trained.safetensors"
    assert b"sub-" not in model_path.read_bytes()
    flags = ["--model", model_path, "--segmenter", "none"]
    assert run_in_process(tmp_path / "bids", tmp_path / "out", "participant", *flags) == 0
    results = map(read_result, list_result_files(tmp_path / "out"))
    assert {result.subject: result.seen_in_training for result in results} == {
        "validation": True,
        "test": False,
    }


def test_killed_run_resumes_to_identical_weights(trained_study):
    output_directory = trained_study.output_directory
    arguments = [*trained_study.arguments, "--name", "resumed"]
    checkpoint_path = output_directory / "training/resumed/checkpoint.pt"

    def get_modification_time():
        return checkpoint_path.exists() and checkpoint_path.stat().st_mtime_ns

    for signal_number in (signal.SIGKILL, signal.SIGTERM):
        previous_time = get_modification_time()
        process = subprocess.Popen(
            build_command("gambas-bids", *arguments), stderr=subprocess.PIPE, text=True
        )
        while get_modification_time() == previous_time:
            assert process.poll() is None, process.stderr.read()
            time.sleep(0.02)
        process.send_signal(signal_number)
        stderr = process.communicate()[1]
    assert process.returncode == 143
    assert f"Stopped at step {Checkpoint.load(checkpoint_path).step} and saved" in stderr
    assert run_program("gambas-bids", *arguments).returncode == 0
    torch.testing.assert_close(
        load_weights(output_directory, "resumed"),
        load_weights(output_directory, "trained"),
        rtol=0,
        atol=0,
    )
    assert run_in_process(*arguments, "--epochs", 7) == 64


@pytest.mark.gpu
@pytest.mark.parametrize("simulation_probability", [0, 0.3])
def test_gpu_run_trains_and_resumes(simulation_probability, tmp_path):
    write_study(tmp_path / "bids", [load_atlas_label_map()], [0, 0.2, 0.4])
    recipe = RECIPE.replace("float32", "mixed")
    recipe += f"[simulation]\nshare = {simulation_probability}\nlive_blocks = 2\n"
    flags = ["--config", write_file(tmp_path / "r.toml", recipe), "--device", "cuda", "--nprocs", 3]
    arguments = [tmp_path / "bids", tmp_path / "out", "train", *flags]
    checkpoint_path = tmp_path / "out/training/trained/checkpoint.pt"
    process = subprocess.Popen(build_command("gambas-bids", *arguments), start_new_session=True)
    while not checkpoint_path.exists():
        assert process.poll() is None
        time.sleep(0.02)
    os.killpg(process.pid, signal.SIGTERM)  # as a scheduler does
    assert process.wait() == 143
    result = run_program("gambas-bids", *arguments)
    assert result.returncode == 0, result.stderr
    checkpoint = Checkpoint.load(checkpoint_path)
    assert checkpoint.step == 360 and checkpoint.best_score > checkpoint.starting_score


def test_two_ranks_fine_tune_on_different_patches(trained_study, tmp_path):
    output_directory = trained_study.output_directory
    # The trained model has seen two of the three subjects, which leaves too few to hold out.
    trained_path, initial_path = (
        output_directory / "models/trained.safetensors",
        tmp_path / "m.safetensors",
    )
    info = read_model_info(trained_path)
    assert run_in_process(*trained_study.arguments, "--name", "two", "--init", trained_path) == 65
    save_generator(
        load_generator(trained_path, info).state_dict(),
        info.model_copy(update={"seen_scans": ()}),
        initial_path,
    )
    flags = ["--name", "two", "--init", initial_path]
    flags += ["--config", write_file(tmp_path / "r.toml", SHORT_RECIPE)]
    result = subprocess.run(
        build_command("gambas-bids", *trained_study.arguments, *flags, "--ranks", 2),
        capture_output=True,
        text=True,
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
    )
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("its starting model") == 1 and "UserWarning" not in result.stderr
    first_pool, second_pool = Checkpoint.load(
        output_directory / "training/two/checkpoint.pt"
    ).image_pools
    assert not torch.equal(first_pool[0], second_pool[0])
    assert read_model_info(output_directory / "models/two.safetensors").scaling == "percentile"


def test_init_rejects_changed_architecture(trained_study, capsys):
    assert run_in_process(*trained_study[:2], "train", "--init", "starter", "--width", 8) == 64
    assert "fixes the network" in capsys.readouterr().err


def write_label_map(path, excluded_tissues=()):
    """Write the atlas's intracranial tissues at 2 mm, with FreeSurfer's label numbers."""
    tissues = load_atlas_label_map().tissues
    tissues = tissues.resample_to(tissues.grid.with_spacing(2.0), "nearest")
    labels = np.zeros(tissues.grid.shape, np.int16)
    for tissue, numbers in FREESURFER.items():
        if tissue not in excluded_tissues:
            labels[tissues.data == tissue] = numbers[0]
    save_volume(tissues.with_data(labels), path)


def test_label_maps_are_used_for_simulation(trained_study, tmp_path):
    """Two runs differ only in the voxels of their label map, so their weights differ only if it is used."""
    simulation = "[simulation]\nshare = 1\nlive_blocks = 1\n"
    flags = ["--config", write_file(tmp_path / "r.toml", SHORT_RECIPE + simulation), "--nprocs", 1]
    flags += ["--split", trained_study.output_directory / "training/trained/split.tsv"]
    flags += ["--seed", 0]  # the only block then samples the label map, not the training subject
    weights = []
    for name, excluded_tissues in {"whole": (), "stripped": (Tissue.CSF,)}.items():
        write_label_map(tmp_path / name / "labels.nii.gz", excluded_tissues)
        arguments = [
            *trained_study.arguments,
            *flags,
            "--name",
            name,
            "--label-maps",
            tmp_path / name,
        ]
        assert run_in_process(*arguments) == 0
        weights.append(load_weights(trained_study.output_directory, name)["generator"])
    assert any(not torch.equal(weights[0][key], weights[1][key]) for key in weights[0])
    info = read_model_info(trained_study.output_directory / "models/whole.safetensors")
    assert "mixed with simulated" in info.trained_on


@pytest.mark.parametrize(("file_count", "simulation_probability"), [(0, 1), (1, 0)])
def test_label_maps_require_files_and_simulation(
    file_count, simulation_probability, trained_study, tmp_path, capsys
):
    (directory := tmp_path / "maps").mkdir()
    if file_count:
        write_label_map(directory / "labels.nii.gz")
    recipe = f"{SHORT_RECIPE}[simulation]\nshare = {simulation_probability}\n"
    flags = ["--config", write_file(tmp_path / "r.toml", recipe), "--name", "rejected"]
    assert run_in_process(*trained_study.arguments, *flags, "--label-maps", directory) == 64
    stderr = capsys.readouterr().err
    assert str(directory) in stderr and "--label-maps" in stderr
    assert not (trained_study.output_directory / "training/rejected/checkpoint.pt").exists()


def test_high_field_study_yields_model_and_templates(trained_study, newborn, tmp_path):
    bids_directory, output_directory = tmp_path / "bids", tmp_path / "out"
    for n in (1, 2, 3):
        source = trained_study.bids_directory / f"sub-0{n}/anat/sub-0{n}_acq-3T_T2w.nii.gz"
        write_file(add_scan(bids_directory, f"sub-{n}", HIGH), source.read_bytes())
    write_ages(bids_directory, **{"1": 0, "2": 0.2, "3": 0.4})
    recipe_path = write_file(tmp_path / "r.toml", SHORT_RECIPE + "[simulation]\nlive_blocks = 2\n")
    assert run_in_process(bids_directory, output_directory, "train", "--config", recipe_path) == 0
    assert (
        "simulated" in read_model_info(output_directory / "models/trained.safetensors").trained_on
    )

    assert (
        run_in_process(bids_directory, output_directory, "template", "--participant-label", 1, 2)
        == 0
    )
    templates = resolve_templates(str(output_directory / "templates"))
    paths = (templates.select_for_age(0).path, *sorted(bids_directory.glob("sub-[12]/anat/*.gz")))
    template_ml, *subject_ml = (register_to_atlas(load_volume(path), 0).volume_ml for path in paths)
    assert template_ml == pytest.approx(np.mean(subject_ml), rel=0.04)
    registration = register_to_template(newborn[1]["axial"], templates, 0)
    assert registration.template.name.startswith("study, 0 to 0.2 months")
