"""The `finetune` recipe, its time estimate, and the splits of a study with several sites."""

from collections import Counter

import numpy as np
import pytest
from helpers import HIGH, add_scan, save_identity_model, write_file

from gambas_app.cli import bids
from gambas_app.cli.train import create_run
from gambas_app.enhancement.enhancer import Enhancer
from gambas_app.enhancement.models import resolve_model
from gambas_app.training import assessment
from gambas_app.training.checkpoint import Checkpoint
from gambas_app.training.recipe import load_recipe

FINETUNE_FLAGS = ("--init", "starter", "--config", "finetune")


def write_paired_study(root, sites):
    """Write a subject with a pair of empty scans for each of `sites`, and return `train`'s arguments."""
    rows = ["participant_id\tage_months\tsite"]
    for index, site in enumerate(sites):
        add_scan(root / "bids", f"sub-{index:02}_acq-axi")
        add_scan(root / "bids", f"sub-{index:02}_acq-3T", HIGH, plane="iso")
        rows.append(f"sub-{index:02}\t{index / 2}\t{site}")
    write_file(root / "bids/participants.tsv", "\n".join(rows))
    return [root / "bids", root / "out", "train", "--device", "cpu", "--omp-nthreads", 1]


def plan_run(*arguments):
    return create_run(bids.build_parser().parse_args(map(str, arguments)))


def run_dry(*arguments):
    return bids.main([*map(str, arguments), "--dry-run"])


@pytest.fixture
def one_second_steps(monkeypatch):
    monkeypatch.setattr("gambas_app.workflows.train.measure_step_seconds", lambda *_: 1.0)


def test_recipe_keeps_starter_network_scaling_loss_and_flips(tmp_path):
    recipe = plan_run(*write_paired_study(tmp_path, "aaa"), *FINETUNE_FLAGS).recipe
    starter = load_recipe("starter")
    assert recipe.generator == resolve_model("starter", None).info.architecture
    assert (recipe.input, recipe.loss) == (starter.input, starter.loss)
    assert recipe.augmentation.is_symmetric


@pytest.mark.usefixtures("one_second_steps")
@pytest.mark.parametrize("pair_count", [3, 40])
def test_recipe_duration_is_independent_of_pair_count(pair_count, tmp_path, capsys):
    assert run_dry(*write_paired_study(tmp_path, "a" * pair_count), *FINETUNE_FLAGS) == 0
    stderr = capsys.readouterr().err
    assert f"from {pair_count} pairs" in stderr and "about 5.6 h" in stderr


@pytest.mark.usefixtures("one_second_steps")
@pytest.mark.parametrize(
    ("flags", "is_expected"),
    [
        (["--init", "starter", "--epochs", 30000], True),
        (["--init", "starter", "--epochs", 10], False),
        (["--width", 2, "--epochs", 30000], False),
        ([*FINETUNE_FLAGS, "--epochs", 30000], False),
    ],
)
def test_estimate_names_recipe_only_for_long_init_run(flags, is_expected, tmp_path, capsys):
    assert run_dry(*write_paired_study(tmp_path, "aaa"), *flags) == 0
    assert ("--config finetune" in capsys.readouterr().err) == is_expected


def test_recipe_requires_init(tmp_path, capsys):
    assert run_dry(*write_paired_study(tmp_path, "aaa"), "--config", "finetune") == 64
    assert "Add --init starter" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("max_count", "expected"), [(0, [*range(6)]), (9, [*range(6)]), (2, [1, 4])]
)
def test_validation_pairs_are_spread_over_split(max_count, expected):
    assert assessment.select_validation_pairs(range(6), max_count) == expected


def test_run_and_verdict_score_same_limited_validation_pairs(tmp_path, monkeypatch):
    """Also checks that the model has flip augmentation, but not its parent's data consistency."""
    initial_path = save_identity_model(tmp_path / "m.safetensors", restoring=True)
    arguments = [*write_paired_study(tmp_path, "a" * 40), "--init", initial_path]
    run = plan_run(*arguments, "--config", "finetune", "--epochs", 1, "--patch-size", 8)
    run.recipe = run.recipe.with_overrides({"schedule": {"steps_per_epoch": 2}})
    rng, splits = np.random.default_rng(0), run.data.split_pairs({})
    for pair in run.data.pairs:
        pair.cache_directory.mkdir(parents=True, exist_ok=True)
        np.save(pair.images_path, rng.uniform(-1, 1, (2, 16, 16, 16)))
        np.savez(pair.regions_path, regions=np.full((16, 16, 16), 2))
    load_arrays, load_counts = assessment.load_evaluation_arrays, Counter()

    def count_load(pair, enhancer):
        load_counts[pair.cache_name] += 1
        return load_arrays(pair, enhancer)

    monkeypatch.setattr(assessment, "load_evaluation_arrays", count_load)
    monkeypatch.setattr(Enhancer, "enhance_scaled", lambda _, scaled: scaled)
    model, checkpoint = run.train_model(splits, lambda _: None)
    summary = run.evaluate_model(model, checkpoint, splits)

    assert len(splits["validation"]) == 6
    assert load_counts.keys() < {pair.cache_name for pair in splits["validation"]}
    assert list(load_counts.values()) == [3] * 4  # the starting model, the trained one, the input
    assert summary.verdict.count("+0.00 dB on 4 of the validation pairs") == 2
    assert model.info.mirrored and not model.info.restoring


def test_new_run_balances_sites_and_resumed_run_keeps_its_split(tmp_path):
    def list_cache_names(splits):
        return {name: [pair.cache_name for pair in pairs] for name, pairs in splits.items()}

    arguments = [*write_paired_study(tmp_path, ["n/a"] * 25), *FINETUNE_FLAGS]
    run = plan_run(*arguments)
    original = run.data.split_pairs({})
    Checkpoint({"pairs": list_cache_names(original)}).save(run.checkpoint_path)

    # One site, in two spellings, has all five test subjects of the original split and no others.
    sites = ["Leeds"] * 25
    for index, pair in enumerate(original["test"]):
        sites[int(pair.scan.subject)] = ("Cape Town", "cape town")[index % 2]
    write_paired_study(tmp_path, sites)
    resumed = plan_run(*arguments).data.split_pairs({})
    assert list_cache_names(resumed) == list_cache_names(original)
    balanced = plan_run(*arguments, "--name", "new").data.split_pairs({})
    counts = {
        name: sum(pair.scan.site != "Leeds" for pair in pairs) for name, pairs in balanced.items()
    }
    assert counts == {"train": 3, "validation": 1, "test": 1}
