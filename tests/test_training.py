"""Recipes, augmentation, data loading and the training loop. test_train_level.py runs the command."""

import multiprocessing
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import pytest
import safetensors.torch
import torch
from helpers import TINY, write_file
from scipy import ndimage
from stub_simulator import StubSimulator, write_noise_pairs

from gambas_app.anatomy.atlas import load_atlas_label_map
from gambas_app.errors import DataError, GambasError, InterruptedRunError, UsageError
from gambas_app.networks.fast.engine import accelerate_generator
from gambas_app.networks.generator import Generator
from gambas_app.networks.model_info import PUBLISHED_INFO, read_model_info
from gambas_app.networks.resvit import load_imagenet_transformer
from gambas_app.networks.weights import load_generator, save_generator
from gambas_app.training import augmentation
from gambas_app.training.checkpoint import Checkpoint
from gambas_app.training.datasets import PatchDataset
from gambas_app.training.initialization import create_initial_generator
from gambas_app.training.loading import open_batch_loader
from gambas_app.training.loop import TrainingRun
from gambas_app.training.optimizers import OptimizerGroup
from gambas_app.training.recipe import Recipe, list_shipped_recipes, load_recipe
from gambas_app.training.simulated import Simulator
from gambas_app.training.split import Strata, draw_split, read_split
from gambas_app.training.trainer import Trainer

CPU = torch.device("cpu")
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
TINY_RECIPE = Recipe(generator=TINY).with_overrides(
    {
        "loss": {"adversarial": 0},
        "schedule": {"epochs": 1, "steps_per_epoch": 24, "patch_size": 8},
        "simulation": {"patches_per_block": 4, "live_blocks": 2},
    }
)
MIN_LOSS_REDUCTION = 0.3
# For each family: width, patch shape, learning rate and step count.
LEARNING_SETTINGS = {
    "gambas": (4, (24, 24, 24), 0.006, 12),
    "umamba": (4, (32, 32, 64), 0.03, 6),
    "swinunetr": (12, (32, 32, 64), 0.01, 4),
}


def test_default_recipe_matches_paper():
    recipe = load_recipe("gambas")
    assert (recipe.loss.l1, recipe.loss.adversarial, recipe.loss.pool) == (100, 1, 50)
    assert recipe.optimiser.betas == (0.5, 0.999)
    assert (recipe.schedule.epochs, recipe.schedule.patch_size) == (1000, 128)
    assert recipe.generator.readout == "full"
    group = OptimizerGroup(torch.nn.Linear(1, 1), recipe.optimiser, scale_loss=False)
    for step, expected_rate in {0: 2e-4, 500: 2e-4, 750: 1e-4, 1000: 0}.items():
        group.start_schedule(1000, step)
        assert group.optimizers[0].param_groups[0]["lr"] == expected_rate
    generator = create_initial_generator(recipe.with_overrides({"generator": {"width": 8}}), None)
    assert generator.encoder_3.conv.weight.std().item() == pytest.approx(0.02, rel=0.05)
    time_steps = torch.nn.functional.softplus(
        generator.bottlenecks[0].context.blocks[0].dt_proj.bias
    )
    assert 0.00099 < time_steps.min() < time_steps.max() < 0.101


def test_recipe_rejects_unknown_key(tmp_path):
    with pytest.raises(UsageError, match=r"r\.toml: schedule\.epoch: unknown key"):
        load_recipe(str(write_file(tmp_path / "r.toml", "[schedule]\nepoch = 3")))


def draw_inversion_batch(shape, sign, rng):
    """The input is 0.8 and -0.8 on the two sides of a random plane, and the target is its negative.

    The plane's normal is near `sign` times the first axis. With both signs, position alone predicts nothing.
    """
    points = np.stack(np.meshgrid(*(np.linspace(-1, 1, n) for n in shape), indexing="ij"), -1)
    normal = rng.normal([sign, 0, 0], 0.2)
    image = 0.8 * np.sign(points @ normal)
    return torch.from_numpy(np.stack([image, -image])).float()[None]


def train_on_inversion(recipe_name, device, is_frozen=False):
    """Return a narrow recipe, its trained generator, held-out inputs, and the loss reduction on those.

    The reduction is the fraction of the L1 loss removed, relative to the initial generator or the
    best constant output, whichever is better. `is_frozen` sets the learning rate to 0.
    """
    recipe = load_recipe(recipe_name)
    width, shape, rate, step_count = LEARNING_SETTINGS[recipe.generator.family]
    recipe = recipe.with_overrides(
        {
            "generator": {
                "width": width,
                # Without these two, nine narrow bottlenecks converge slowly and erratically.
                "stem": 3,
                "skips": True,
                "transformer_width": 16,
                "transformer_depth": 1,
            },
            "loss": {"discriminator_width": 2},
            "optimiser": {"imagenet": False, "rate": rate, "warmup_steps": 0, "decay_share": 0.5},
            "schedule": {
                "patch_size": 64 if 64 in shape else 32,
                "precision": "float32" if device == "cpu" else "mixed",
            },
        }
    )
    if is_frozen:  # validation would reject this rate
        recipe = recipe.model_copy(
            update={"optimiser": recipe.optimiser.model_copy(update={"rate": 0.0})}
        )
    generator, rng = create_initial_generator(recipe, None), np.random.default_rng(0)
    inputs, targets = torch.cat([draw_inversion_batch(shape, sign, rng) for sign in (1, -1)]).split(
        1, 1
    )

    @torch.no_grad()
    def compute_held_out_loss():
        return (generator.cpu().eval()(inputs) - targets).abs().mean().item()

    baseline_loss = min(compute_held_out_loss(), (targets - targets.median()).abs().mean().item())
    trainer = Trainer(generator, recipe, torch.device(device))
    trainer.start_schedule(step_count)
    for step in range(step_count):
        trainer.train_batch(draw_inversion_batch(shape, (-1) ** step, rng).to(device), rng)
    return recipe, generator, inputs, 1 - compute_held_out_loss() / baseline_loss


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", list_shipped_recipes())
def test_shipped_recipe_reduces_held_out_loss_and_loads_as_model(name, device, tmp_path):
    recipe, generator, inputs, loss_reduction = train_on_inversion(name, device)
    assert loss_reduction > MIN_LOSS_REDUCTION
    path = tmp_path / "model.safetensors"
    info = PUBLISHED_INFO.model_copy(update={"architecture": recipe.generator})
    save_generator(generator.state_dict(), info, path)
    loaded = accelerate_generator(load_generator(path, read_model_info(path)), CPU)
    with torch.no_grad():
        torch.testing.assert_close(loaded(inputs[:1]), generator(inputs[:1]), atol=5e-3, rtol=0)


def test_zero_learning_rate_does_not_reduce_held_out_loss():
    *_, loss_reduction = train_on_inversion("ablation-no-mamba", "cpu", is_frozen=True)
    assert loss_reduction < 1e-4


@pytest.mark.parametrize(("patch_size", "expected_dtype"), [(24, None), (32, torch.bfloat16)])
def test_trainer_uses_float32_for_small_patches_on_cpu(patch_size, expected_dtype, monkeypatch):
    monkeypatch.setattr("gambas_app.training.trainer.get_half_dtype", lambda _: torch.bfloat16)
    recipe = Recipe(generator=TINY).with_overrides({"schedule": {"patch_size": patch_size}})
    assert Trainer(Generator(TINY), recipe, CPU).autocast_dtype == expected_dtype


def test_loss_weights_small_lesions_up_and_extracranial_voxels_down(tmp_path):
    recipe = load_recipe("starter").with_overrides(
        {
            "generator": {"width": 2},
            "loss": {"small_lesions": 3, "outside_brain": 0.25},
            "schedule": {"batch": 1, "patch_size": 32},
            "simulation": {"fused_share": 0},
        }
    )
    simulator = Simulator(recipe, [load_atlas_label_map()])
    _, target, weights = simulator.simulate_block(np.random.default_rng(0))
    assert (weights.min(), weights.max()) == pytest.approx((0.25, 4))
    assert np.median(weights[target == -1]) == 0.25
    assert np.median(weights[weights > 0.5]) == pytest.approx(1)

    np.save(tmp_path / "pair.npy", np.zeros((2, 24, 32, 32), np.float16))
    with open_batch_loader(
        PatchDataset(recipe, [tmp_path / "pair.npy"], None), range(1), CPU
    ) as batches:
        (batch,) = batches
    assert (batch[0, 2] == 1).all()

    # An untrained generator returns its input, so the error is 0.5 in every voxel.
    batch[0, 1], batch[0, 2, :8] = batch[0, 0] + 0.5, 4
    trainer, mean_weight = Trainer(Generator(recipe.generator), recipe, CPU), 1 + 3 * 8 / 32
    losses = trainer.train_batch(batch, np.random.default_rng(0))
    assert losses == pytest.approx({"l1": 0.5 * mean_weight, "rmse": 0.5 * mean_weight**0.5})
    with pytest.raises(UsageError, match="small_lesions > 0 requires"):
        recipe.with_overrides({"simulation": {"fine_detail": False}})


def test_augmentation_is_symmetric_only_with_all_flips_and_nothing_else():
    starter = load_recipe("starter")
    assert starter.augmentation.is_symmetric
    for overrides in ({"flips": ["left-right"] * 3}, {"contrast": 0.1}):
        assert not starter.with_overrides({"augmentation": overrides}).augmentation.is_symmetric


def test_resvit_loads_vit_in_timm_layout(tmp_path):
    shapes = {
        "norm1": (8,),
        "attn.qkv": (24, 8),
        "attn.proj": (8, 8),
        "norm2": (8,),
        "mlp.fc1": (32, 8),
        "mlp.fc2": (8, 32),
    }
    layers = {f"blocks.0.{name}": shape for name, shape in shapes.items()} | {
        "norm": (8,),
        "head": (5, 8),
    }
    tensors = {
        f"{name}.{kind}": torch.randn(size)
        for name, shape in layers.items()
        for kind, size in (("weight", shape), ("bias", shape[:1]))
    }
    safetensors.torch.save_file(
        tensors | {"pos_embed": torch.randn(1, 197, 8)}, tmp_path / "vit.safetensors"
    )
    transformer = load_imagenet_transformer(tmp_path / "vit.safetensors", 8, 1)
    assert torch.equal(
        transformer.layers[0].self_attn.in_proj_weight, tensors["blocks.0.attn.qkv.weight"]
    )
    assert transformer(torch.randn(1, 256, 8)).shape == (1, 256, 8)
    with pytest.raises(DataError, match="lacks"):
        load_imagenet_transformer(tmp_path / "vit.safetensors", 8, 2)


@pytest.mark.parametrize("kind", [kind for kind, _ in Recipe().augmentation])
def test_augmentation_transforms_all_channels_without_blurring_target(kind):
    image = torch.from_numpy(
        ndimage.gaussian_filter(
            np.random.default_rng(0).standard_normal((32,) * 3, np.float32), 0.9
        )
    )
    augmented, target, weights = augmentation.apply_augmentation(
        torch.stack([image] * 3), kind, Recipe().augmentation, "RAS", np.random.default_rng(2)
    )
    assert not torch.equal(augmented, image) and torch.equal(weights, target)
    assert torch.equal(target, image if kind in ("contrast", "brightness") else augmented)
    inner = (slice(5, -5),) * 3
    assert target[inner].diff().std() > 0.92 * image[inner].diff().std()


def test_cubic_sampling_matches_scipy():
    image, indices = torch.rand(1, 12, 12, 12), 11 * torch.rand(12, 12, 12, 3)
    expected = ndimage.map_coordinates(
        image[0].numpy(), indices.movedim(-1, 0).numpy(), mode="mirror"
    )
    assert np.allclose(augmentation.sample_cubic(image, indices)[0], expected, atol=1e-4)


def test_split_is_seeded_and_stratified(tmp_path):
    subjects = {str(n): Strata(n % 37, "FM"[n % 3 == 0]) for n in range(100)}
    split = draw_split(subjects, 0)
    assert split == draw_split(subjects, 0) != draw_split(subjects, 1)
    table = pd.DataFrame(subjects.values(), index=list(subjects)).assign(part=pd.Series(split))
    groups = table.assign(is_male=table.sex == "M").groupby("part")
    assert groups.size().to_dict() == {"train": 64, "validation": 16, "test": 20}
    assert np.ptp(groups.age_months.mean()) < 3 and np.ptp(groups.is_male.mean()) < 0.1
    with pytest.raises(DataError, match="second split"):
        read_split(
            write_file(tmp_path / "s.tsv", "participant_id\tsplit\nsub-1\ttrain\n1\ttest\n"),
            ["1"],
            tmp_path,
        )


def test_split_balances_sites_without_unbalancing_age_or_sex():
    errors = []
    for seed in range(20):
        rng = np.random.default_rng(seed)
        table = pd.DataFrame(
            {
                "age": rng.uniform(0, 36, 40),
                "sex": rng.choice(["F", "M"], 40),
                "site": rng.permutation(np.repeat(list("abcd"), [15, 10, 10, 5])),
            }
        ).rename(index=str)
        split = draw_split({label: Strata(*row) for label, row in table.iterrows()}, seed)
        for name in ("validation", "test"):
            held_out = table[pd.Series(split)[table.index] == name]
            for column in ("site", "sex"):
                expected_counts = table[column].value_counts(normalize=True) * len(held_out)
                difference = expected_counts.sub(held_out[column].value_counts(), fill_value=0)
                assert difference.abs().max() < 1, (seed, name, column)
            errors.append(abs(held_out.age.mean() - table.age.mean()))
    assert np.mean(errors) < 1.5  # months; a simple random sample errs by about 3


@pytest.mark.parametrize("site", ["", "a"])
def test_single_site_split_equals_released_split(site):
    subjects = {f"{n:02}": Strata(n * 7 % 12, "FM"[n % 2], site) for n in range(12)}
    held_out = {label: name for label, name in draw_split(subjects, 0).items() if name != "train"}
    assert held_out == {"06": "validation", "07": "validation", "08": "test", "09": "test"}


def test_nan_loss_stops_run_and_keeps_last_finite_checkpoint(tmp_path):
    recipe = TINY_RECIPE.with_overrides({"schedule": {"checkpoint_seconds": 0}})
    generator, dataset = Generator(TINY), PatchDataset(recipe, write_noise_pairs(tmp_path), None)
    run = TrainingRun(Trainer(generator, recipe, CPU), dataset, lambda _: 0, tmp_path / "c.pt", {})

    def corrupt_weights(report):
        if report.step == 3:
            generator.encoder_1.conv.bias.data.fill_(torch.nan)

    with pytest.raises(GambasError, match="NaN or infinite at step 4"):
        run.run_steps(corrupt_weights)
    checkpoint = Checkpoint.load(tmp_path / "c.pt")
    weights = checkpoint.trainer_state["generator"]["weights"]
    assert checkpoint.step == 3 and all(weight.isfinite().all() for weight in weights.values())


def test_run_saves_when_workers_are_signaled_and_resumes_with_other_worker_count(tmp_path):
    def create_run(name, worker_count):
        trainer = Trainer(create_initial_generator(TINY_RECIPE, None), TINY_RECIPE, CPU)
        dataset = PatchDataset(TINY_RECIPE, [], StubSimulator())
        return TrainingRun(trainer, dataset, signal_workers, tmp_path / name, {}, worker_count)

    def signal_workers(_generator=None):
        """The first validation calls this while the workers are still importing."""
        pids = [str(worker.pid) for worker in multiprocessing.active_children()]
        # From another process, because DataLoader's handler treats the parent's SIGTERM differently.
        for name in ("-TERM", "-INT"):
            subprocess.run(["sh", "-c", f"kill {name} {' '.join(pids)}"], check=True)
        return 0

    def interrupt_run(report):
        if report.step == 2:
            signal_workers()
        if report.step == 9:
            os.kill(os.getpid(), signal.SIGTERM)

    with pytest.raises(InterruptedRunError, match="Stopped at step 10"):
        create_run("resumed", 2).run_steps(interrupt_run)
    assert not multiprocessing.active_children()
    resumed, uninterrupted = (
        create_run(name, 1).run_steps(lambda _: None) for name in ("resumed", "uninterrupted")
    )
    torch.testing.assert_close(resumed.best_weights, uninterrupted.best_weights, rtol=0, atol=0)


@pytest.mark.parametrize("device", DEVICES)
def test_workers_simulate_each_block_once_from_mapped_sources(device, tmp_path):
    log_path = tmp_path / "calls.log"
    dataset = PatchDataset(TINY_RECIPE, [], StubSimulator((np.zeros(1000),), log_path))
    with open_batch_loader(dataset, range(24), torch.device(device), 2) as batches:
        actual = torch.cat(list(batches))
    pids, checksums, is_mapped = zip(
        *map(str.split, log_path.read_text().splitlines()), strict=True
    )
    assert (
        len(checksums) == len(set(checksums)) == 7
    )  # 24 patches at 4 per block, and one more in the window
    assert len(set(pids) - {str(os.getpid())}) == min(2, os.process_cpu_count())
    assert set(is_mapped) == {"True"}
    assert actual.device.type == device
    np.testing.assert_array_equal(actual.cpu(), [dataset[index] for index in range(24)])


def test_worker_simulates_same_patch_as_main_process():
    recipe = TINY_RECIPE.with_overrides({"schedule": {"patch_size": 32}})
    dataset = PatchDataset(recipe, [], Simulator(recipe, [load_atlas_label_map()]))
    expected = dataset[0]
    with open_batch_loader(dataset, range(1), CPU) as batches:
        np.testing.assert_allclose(next(batches)[0], expected, rtol=0, atol=1e-4)


def test_loader_reports_killed_worker():
    dataset = PatchDataset(TINY_RECIPE, [], StubSimulator())
    with (
        pytest.raises(GambasError, match=r"was killed.*--nprocs"),
        open_batch_loader(dataset, range(24), CPU) as batches,
    ):
        (worker,) = multiprocessing.active_children()
        worker.kill()
        list(batches)


KILLED_PARENT_SCRIPT = """
import multiprocessing, os, torch
from stub_simulator import StubSimulator
from gambas_app.training.datasets import PatchDataset
from gambas_app.training.loading import open_batch_loader
from gambas_app.training.recipe import Recipe

dataset = PatchDataset(Recipe(), [], StubSimulator())
with open_batch_loader(dataset, range(1000), torch.device("cpu")) as batches:
    next(batches)
    print(multiprocessing.active_children()[0].pid, flush=True)
    os.kill(os.getpid(), 9)
"""


def test_worker_exits_when_parent_is_killed(tmp_path):
    with subprocess.Popen(
        [sys.executable, "-c", KILLED_PARENT_SCRIPT],
        cwd=Path(__file__).parent,
        env=os.environ | {"TMPDIR": str(tmp_path)},
        stdout=subprocess.PIPE,
    ) as parent:
        worker_pid = int(parent.stdout.readline())
    assert parent.returncode == -signal.SIGKILL
    deadline = time.monotonic() + 20
    with suppress(psutil.NoSuchProcess):
        while psutil.Process(worker_pid).status() != psutil.STATUS_ZOMBIE:
            assert time.monotonic() < deadline
            time.sleep(0.05)
