"""What `template` and `train` reuse, refuse and hold out, with instant steps."""

import json

import nibabel
import pytest
from fake_steps import add_noise_scan
from helpers import HIGH, save_identity_model, write_ages, write_file
from studies import Study

from gambas_app.anatomy.templates import STARTER, resolve_templates
from gambas_app.bids.plan import make_plan
from gambas_app.config import RunConfig, Selection
from gambas_app.enhancement.models import resolve_model
from gambas_app.errors import DataError
from gambas_app.resources import Resources
from gambas_app.training.recipe import Recipe
from gambas_app.workflows.training_data import TrainingData

SUBJECTS = [f"{number:02}" for number in range(1, 11)]


@pytest.fixture
def study(tmp_path, fake_steps):
    """Ten paired subjects, aged 1 to 10 months."""
    study = Study(tmp_path)
    for subject in SUBJECTS:
        add_noise_scan(study.dataset, f"sub-{subject}_acq-axi")
        add_noise_scan(study.dataset, f"sub-{subject}_acq-3T", HIGH, "isotropic")
    write_ages(study.dataset, **{subject: int(subject) for subject in SUBJECTS})
    return study


def prepare_splits(study, **options):
    """Return the `TrainingData` of `study`, and the subjects of each split."""
    data = TrainingData(
        RunConfig(Selection(study.dataset), study.output), Recipe(), STARTER, **options
    )
    splits = data.split_pairs(data.prepare_pairs(data.pairs, Resources(), lambda *_: None))
    return data, splits


def list_subjects(splits, *names):
    return {pair.scan.subject for name in names or splits for pair in splits[name]}


def mirror_qform(path):
    image = nibabel.load(path)
    image = nibabel.Nifti1Image(image.get_fdata(), image.affine)
    image.set_qform(image.affine * [-1, 1, 1, 1], "scanner", update_affine=False)
    nibabel.save(image, path)


def test_template_age_bins_divide_subjects(study, fake_steps):
    assert study.run_level("template", "--age-bins", 4, 8) == 0
    templates = resolve_templates(str(study.output / "templates")).templates
    assert [template.name for template in templates] == [
        "study, 1 to 3 months, n = 3",
        "study, 4 to 7 months, n = 4",
        "study, 8 to 10 months, n = 3",
    ]
    assert (
        study.run_level("template", "--age-bins", 4, 8) == 0 and fake_steps.calls["template"] == 3
    )
    write_file(templates[0].path, templates[0].path.read_bytes()[:50])
    assert (
        study.run_level("template", "--age-bins", 4, 8) == 0 and fake_steps.calls["template"] == 4
    )


@pytest.mark.parametrize("options", [["--participant-label", "01", "02"], ["--age-bins", "5"]])
def test_template_refuses_to_replace_set(study, fake_steps, capsys, options):
    assert study.run_level("template", "--age-bins", 20) == 0
    index = study.output / "templates/templates.json"
    before = json.loads(index.read_text())
    assert study.run_level("template", "--age-bins", 20, *options) == 64
    assert str(index) in capsys.readouterr().err
    assert json.loads(index.read_text()) == before and fake_steps.calls["template"] == 1


def test_scan_with_doubtful_handedness_is_not_learnt_from(study, capsys):
    mirror_qform(study.dataset / "sub-01/anat/sub-01_acq-axi_T2w.nii.gz")
    mirror_qform(study.dataset / "sub-02/anat/sub-02_acq-3T_T2w.nii.gz")
    data, splits = prepare_splits(study)
    assert list_subjects(splits) == set(SUBJECTS[2:])
    assert all("left and right" in reason for reason in data.excluded.values())
    assert study.run_level("template", "--dry-run") == 0
    assert "sub-02_acq-3T_T2w.nii.gz: its qform and sform disagree" in capsys.readouterr().err


@pytest.mark.parametrize("seen_count", [3, 8])
def test_fine_tuning_never_holds_out_seen_subjects(study, seen_count):
    seen = set(SUBJECTS[:seen_count])
    # The model knows one scan of each subject, by its voxels.
    hashes = [
        scan.hash_voxels()
        for scan in make_plan(Selection(study.dataset)).high_field
        if scan.subject in seen
    ]
    model = resolve_model(
        str(save_identity_model(study.root / "m.safetensors", seen_scans=hashes)), None
    )
    _, splits = prepare_splits(study, initial_model=model)
    assert seen <= list_subjects(splits, "train") and splits["validation"] and splits["test"]
    assert not seen & list_subjects(splits, "validation", "test")

    table = write_file(
        study.root / "split.tsv", "participant_id\tsplit\n02\ttrain\n10\tvalidation\n01\ttest\n"
    )
    with pytest.raises(DataError, match=r"line 4.*holds out sub-01"):
        prepare_splits(study, initial_model=model, split_file=table)


def test_fine_tuning_needs_two_unseen_subjects(study):
    hashes = [scan.hash_voxels() for scan in make_plan(Selection(study.dataset)).high_field[1:]]
    model = resolve_model(
        str(save_identity_model(study.root / "m.safetensors", seen_scans=hashes)), None
    )
    with pytest.raises(DataError, match="all but 1 of these 10"):
        prepare_splits(study, initial_model=model)


@pytest.mark.parametrize("length", [0, 600], ids=["no header", "truncated voxels"])
def test_train_fails_if_every_low_field_scan_is_unreadable(study, capsys, length):
    for path in study.dataset.rglob("*axi_T2w.nii.gz"):
        write_file(path, path.read_bytes()[:length])
    assert study.run_level("train", "--width", 2, "--patch-size", 24) == 65
    assert "acq-axi_T2w.nii.gz: is not a" in capsys.readouterr().err
    assert not (study.output / "models").exists()


def test_failed_pair_is_prepared_on_next_run(study, fake_steps):
    def fail_first_call():
        if fake_steps.calls["pair"] == 1:
            raise DataError("ANTs could not register it.")

    fake_steps.hooks["pair"] = fail_first_call
    data, first = prepare_splits(study)
    assert len(list_subjects(first)) == 9 and list(data.excluded.values()) == [
        "ANTs could not register it."
    ]
    assert len(list_subjects(prepare_splits(study)[1])) == 10 and fake_steps.calls["pair"] == 11

    # A checkpoint of the first run keeps its splits, and the further pair is listed.
    names = {name: [pair.cache_name for pair in pairs] for name, pairs in first.items()}
    data, resumed = prepare_splits(study, resumed_splits=names)
    assert {name: [pair.cache_name for pair in pairs] for name, pairs in resumed.items()} == names
    assert "another --name" in next(iter(data.excluded.values()))
