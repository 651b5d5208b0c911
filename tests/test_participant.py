"""The participant level from end to end, and the faults of real machines."""

import json
import os
import resource
import shutil
import signal
import subprocess
import sys
import time

import ants
import numpy as np
import psutil
import pytest
from helpers import (
    HIGH,
    add_scan,
    build_command,
    hash_directory,
    run_program,
    write_ages,
    write_file,
)
from studies import Study

from gambas_app import resources
from gambas_app.bids.tables import read_table
from gambas_app.imaging.loading import load_volume, save_volume

MARKUP = "=<img src=x onerror=alert(1)>"


@pytest.fixture(scope="module")
def starter_run(newborn, tmp_path_factory):
    """With the starter set: a paired newborn in three planes, a truncated file and a misnamed one."""
    study = Study(tmp_path_factory.mktemp("study with spaces"))
    for plane, scan in newborn[1].items():
        add_scan(study.dataset, f"sub-01_ses-a_acq-{plane[:3]}", volume=scan.reorient("LPS"))
    add_scan(study.dataset, "sub-01_ses-a_acq-3T", HIGH, newborn[0])
    truncated = add_scan(study.dataset, "sub-02", volume=newborn[1]["axial"])
    write_file(truncated, truncated.read_bytes()[:50_000])
    write_file(study.dataset / "sub-02/anat/sub-02_T2w_AXI.nii.gz", "")
    write_file(
        study.dataset / "participants.tsv",
        f"participant_id\tage_weeks\tsite\n01\t0\t{MARKUP}\n02\t1\tB\n",
    )
    before, work_directory = hash_directory(study.dataset), study.root / "work"
    process = run_program(
        "gambas-bids",
        study.dataset,
        study.output,
        "participant",
        "--output-spaces",
        "orig",
        "-w",
        work_directory,
    )
    assert hash_directory(study.dataset) == before and not any(work_directory.iterdir())
    assert study.run_level("group") == 0
    return study, process


def test_truncated_scan_fails_alone(starter_run):
    study, process = starter_run
    assert process.returncode == 65 and "Traceback" not in process.stderr, process.stderr
    assert "sub-02_T2w.nii.gz: is not a whole NIfTI" in process.stderr
    assert "gambas-tools fetch" in process.stderr and not process.stdout
    rows = read_table(study.output / "group_status.tsv", "source")
    assert [row.cells["status"] for row in rows] == ["done", "failed", "skipped"]
    assert not list(study.output.glob("sub-02/**/*.nii.gz"))


def test_enhanced_image_scores_higher_than_unenhanced(starter_run):
    result = starter_run[0].read_results()["sub-01_ses-a_acq-axi"]
    unenhanced, enhanced = result.methods["unenhanced"], result.methods["enhanced"]
    assert len(result.fused_with) == 2
    assert enhanced.image_scores["brain"]["psnr"] > unenhanced.image_scores["brain"]["psnr"]
    assert enhanced.label_scores["all CSF"]["dice"] > unenhanced.label_scores["all CSF"]["dice"]
    assert 0.5 < enhanced.image_scores["field of view"]["ssim"] < 1


def test_outputs_are_valid_bids(starter_run):
    process = run_program("bids-validator-deno", starter_run[0].output, "--format", "json")
    issues = json.loads(process.stdout)["issues"]["issues"]
    assert not [issue for issue in issues if issue["severity"] == "error"]
    assert process.returncode == 0


def test_transform_works_in_ants_and_orig_space_overlays_scan(starter_run):
    study = starter_run[0]
    source = study.dataset / "sub-01/ses-a/anat/sub-01_ses-a_acq-axi_T2w.nii.gz"
    stem = study.output / "sub-01/ses-a/anat/sub-01_ses-a_acq-axi"
    transformed = ants.apply_transforms(
        ants.image_read(f"{stem}_space-aligned_desc-preproc_T2w.nii.gz"),
        ants.image_read(str(source)),
        [f"{stem}_from-orig_to-aligned_mode-image_xfm.txt"],
    )
    scan = load_volume(source)
    record = json.loads(next(study.output.glob("sub-01/records/*/register.stage.json")).read_text())
    grid = load_volume(next(study.output.rglob("*desc-preproc_T2w.nii.gz"))).grid
    expected = scan.resample_to(grid.apply_transform(np.array(record["values"]["to_scan"])))
    assert np.corrcoef(transformed.numpy().ravel(), expected.data.ravel())[0, 1] > 0.9999
    image, labels = (
        load_volume(stem.with_name(f"{stem.name}_space-orig_{name}.nii.gz"))
        .resample_to(scan.grid, "nearest")
        .data
        for name in ("desc-starter_T2w", "seg-unet_desc-starter_dseg")
    )
    assert np.corrcoef(image.ravel(), scan.data.ravel())[0, 1] > 0.95
    assert scan.data[labels == 4].mean() > 1.2 * scan.data[labels == 10].mean()


def test_pages_work_in_browser(starter_run, page):
    output = starter_run[0].output
    page.goto((output / "group.html").as_uri())
    assert "1 failed" in page.inner_text("#verdict") and "Wilcoxon" in page.inner_text("body")
    assert "No curve for any volume" in page.inner_text(".growth-note")
    page.click("text=sub-02_T2w.nii.gz >> nth=0")
    assert "A scan failed" in page.inner_text("#verdict")

    page.goto((output / "sub-01.html").as_uri())
    assert MARKUP in page.inner_text("body")
    assert page.evaluate(
        "document.images.length > 8 && [...document.images].every(i => i.naturalWidth > 0)"
    )
    assert "at least 0.7" in page.inner_text(".checks") and not page.locator(".beyond").count()
    assert page.locator("#charts circle").count() == 11
    sliders = [*page.locator(".comparison input").all(), *page.locator(".stack input").all()]
    assert len(sliders) == 3 + 3 + 3
    for slider in sliders:  # each changes its own view
        screenshots = []
        for position in ("10", "20"):
            slider.fill(position)
            screenshots.append(slider.locator("xpath=preceding-sibling::div").screenshot())
        assert screenshots[0] != screenshots[1]

    page.goto((output / "qc.html").as_uri())
    assert page.evaluate(
        "[...document.querySelectorAll('main img')].every(i => i.naturalWidth > 0)"
    )
    assert page.locator("main img").count() == 3 + 3 and MARKUP in page.inner_text("#summary")


@pytest.fixture
def study(newborn, tmp_path):
    """One newborn, with an age for a second."""
    study = Study(tmp_path)
    add_scan(study.dataset, "sub-01", volume=newborn[1]["axial"])
    write_ages(study.dataset, **{"01": 0, "02": 0})
    return study


@pytest.fixture
def quick_options(tiny_model):
    return ["--model", tiny_model, "--segmenter", "none"]


def test_added_reference_and_comparison_are_scored(study, quick_options, newborn):
    assert study.run_level("participant", *quick_options) == 0
    stats = {name: stat for name, stat in study.stat_derivatives().items() if ".jpg" not in name}
    add_scan(study.dataset, "sub-01_acq-3T", HIGH, newborn[0])
    save_volume(newborn[0], study.root / "other/sub-01_desc-best_T2w.nii.gz")
    assert study.run_level("participant", "--compare", f"SF-Net={study.root / 'other'}") == 0
    assert stats.items() <= study.stat_derivatives().items()
    methods = study.read_results()["sub-01"].methods
    psnr = {
        name: methods[name].image_scores["brain"]["psnr"]
        for name in ("unenhanced", "enhanced", "SFNet")
    }
    assert psnr["enhanced"] == pytest.approx(psnr["unenhanced"], abs=0.01) and psnr["SFNet"] > 60


@pytest.mark.gpu
def test_gpu_image_is_close_to_cpu_image(study):
    images = []
    for device in ("cpu", "cuda"):
        options = ["--device", device, "--segmenter", "none", "--nprocs", 3]
        process = run_program(
            "gambas-bids", study.dataset, study.root / device, "participant", *options
        )
        assert process.returncode == 0, process.stderr
        images.append(
            load_volume(next((study.root / device).rglob("*desc-starter_T2w.nii.gz"))).data
        )
    assert 0 < np.abs(images[0] - images[1]).max() < 0.01 * images[0].max()


def test_full_disk_stops_run_without_output(study, quick_options):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (10**6, 10**6))

    arguments = [study.dataset, study.output, "participant", *quick_options]
    process = run_program("gambas-bids", *arguments, preexec_fn=limit_file_size)
    assert process.returncode == 73 and "free space" in process.stderr
    assert "Traceback" not in process.stderr and not list(study.output.rglob("*.nii.gz"))


def test_failed_freesurfer_keeps_enhanced_image(study, quick_options):
    write_file(study.root / "bin/mri_synthseg", "#!/bin/sh\necho no licence; exit 1\n").chmod(0o755)
    process = run_program(
        "gambas-bids",
        *(study.dataset, study.output, "participant", *quick_options, "--segmenter", "freesurfer"),
        env=os.environ | {"FREESURFER_HOME": str(study.root)},
    )
    assert process.returncode == 65 and "no licence" in process.stderr
    assert study.read_results()["sub-01"].status == "incomplete"
    assert list(study.output.rglob("*desc-tiny_T2w.nii.gz"))


def test_truncated_weights_stop_run_before_any_work(study, authors_weights, newborn, capsys):
    truncated = write_file(study.root / "truncated.pth", authors_weights.read_bytes()[: 10**6])
    options = ["--model", truncated, "--mamba-readout", "published"]
    assert study.run_level("participant", *options) == 64  # its axis order is unknown
    save_volume(newborn[0], template := study.root / "template.nii.gz")
    assert study.run_level("participant", *options, "--template", template) == 65
    assert "cut short" in capsys.readouterr().err and not study.output.exists()


def wait_until_exists(directory, pattern, process):
    while not list(directory.glob(pattern)):
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.02)


def test_interrupted_and_concurrent_runs_equal_uninterrupted_one(study, quick_options, newborn):
    add_scan(study.dataset, "sub-02", volume=newborn[1]["coronal"])
    arguments = [study.dataset, study.output, "participant", *quick_options]
    # Neither --help nor the scheduling process may import torch or ANTs.
    program = "import sys; from gambas_app.cli import bids; print(bids.main(), {'torch', 'ants.lib'} & set(sys.modules))"
    assert (
        subprocess.check_output([sys.executable, "-c", program, *arguments], text=True)
        == "0 set()\n"
    )
    expected = hash_directory(study.output)
    shutil.rmtree(study.output)

    work_directory = study.root / "work"
    command = build_command("gambas-bids", *arguments, "-w", work_directory, "--nprocs", 1)

    def interrupt_run(select_process, signal_number):
        """Signal a process while the first pending scan is being preprocessed."""
        process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
        wait_until_exists(work_directory, "*/*/scan_0000/preprocess_wf/*/_inputs.pklz", process)
        select_process(psutil.Process(process.pid)).send_signal(signal_number)
        stderr = process.communicate(timeout=300)[1]  # the pipe closes only when no worker is left
        assert "Traceback" not in stderr
        return process.returncode, stderr

    status, stderr = interrupt_run(lambda run: run.children(recursive=True)[-1], signal.SIGKILL)
    assert status == 65 and "worker was killed" in stderr
    statuses = {name: result.status for name, result in study.read_results().items()}
    assert statuses == {"sub-01": "failed", "sub-02": "flagged"}
    status, stderr = interrupt_run(lambda run: run, signal.SIGTERM)
    assert status == 143 and "SIGTERM" in stderr
    assert interrupt_run(lambda run: run, signal.SIGKILL)[0] and any(work_directory.iterdir())
    jobs = [subprocess.Popen(command) for _ in range(2)]
    assert [job.wait() for job in jobs] == [0, 0]
    assert hash_directory(study.output) == expected and not any(work_directory.iterdir())


def test_allocation_limits_cores_and_memory(monkeypatch, tmp_path):
    monkeypatch.setattr(os, "process_cpu_count", lambda: 64)
    monkeypatch.setattr(resources, "_CGROUP_ROOT", tmp_path)
    write_file(tmp_path / "cpu.max", "400000 100000")
    write_file(tmp_path / "memory.max", str(2**31))
    assert (resources.get_allocated_cores(), resources.get_allocated_memory_gb()) == (4, 2)
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "3")
    monkeypatch.setenv("SLURM_MEM_PER_CPU", "512")
    assert (resources.get_allocated_cores(), resources.get_allocated_memory_gb()) == (3, 1.5)
