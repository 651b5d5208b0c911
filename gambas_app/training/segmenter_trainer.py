"""Training of the segmentation network, in stages that each resume from a checkpoint."""

import time
from collections import deque
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated

import numpy as np
import torch
import torch.nn.functional as F
from einops import rearrange
from pydantic import BaseModel, ConfigDict, Field, PositiveInt
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from gambas_app.anatomy.tissues import BILATERAL, make_tissue_indicator
from gambas_app.files import write_atomically
from gambas_app.imaging.separable import blur_array
from gambas_app.networks.segmenter import (
    CLASS_COUNT,
    CONTEXT_STRIDE,
    GRID_SHAPE,
    OVERVIEW_STRIDE,
    SegmenterNetwork,
)
from gambas_app.training.muon import Float32Muon
from gambas_app.training.optimizers import OptimizerGroup
from gambas_app.training.recipe import OptimizerSettings
from gambas_app.training.segmenter_samples import LabeledHead, compute_class_fractions

_DICE_WEIGHT, _SIDE_WEIGHT, _CONTEXT_WEIGHT = 0.3, 0.1, 0.3
_MIN_DICE_VOXELS = 30
_LOSS_STRIDE = 5  # neighbouring blocks are redundant, so the loss takes every fifth
_CHECKPOINT_SECONDS = 180


class Stage(BaseModel):
    """One run of the learning rate schedule."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    steps: PositiveInt
    batch: PositiveInt  # on a CPU, PyTorch's fast convolutions need at least 2
    crop_size: Annotated[int, Field(gt=0, multiple_of=CONTEXT_STRIDE)]
    steps_per_head: PositiveInt
    initial_heads: PositiveInt  # simulated before the first step
    pooled_heads: PositiveInt  # crops come from the latest heads
    enhanced_fraction: Annotated[float, Field(ge=0, le=1)]
    optimiser: OptimizerSettings


def train_stage(
    network: SegmenterNetwork,
    stage: Stage,
    dataset: Dataset[LabeledHead],
    checkpoint_path: Path,
    worker_count: int,
    report: Callable[[int, float], None],
) -> None:
    """Train `network` on `dataset`, which `worker_count` processes simulate.

    Training resumes from `checkpoint_path`. `report` receives the step and the mean loss whenever
    a checkpoint is written.
    """
    device = network.priors.device
    network.to(memory_format=torch.channels_last_3d)
    optimizers, start_step = (
        OptimizerGroup(network, stage.optimiser, scale_loss=False, muon_class=Float32Muon),
        0,
    )
    if checkpoint_path.exists():
        checkpoint = torch.load(checkpoint_path, device)
        network.load_state_dict(checkpoint["network"])
        optimizers.load_state_dict(checkpoint["optimizers"])
        start_step = checkpoint["step"]
    optimizers.start_schedule(stage.steps, start_step)
    head_count = stage.initial_heads + stage.steps // stage.steps_per_head + 1
    loader = DataLoader(
        dataset,
        batch_size=None,
        sampler=range(start_step // stage.steps_per_head, head_count),
        num_workers=worker_count,
        multiprocessing_context="forkserver" if worker_count else None,
    )
    heads = (_move_head(head, device) for head in loader)
    pool = deque((next(heads) for _ in range(stage.initial_heads)), stage.pooled_heads)
    if not network.priors.any():
        network.priors.copy_(_compute_priors(pool))
    positions, losses, checkpoint_time = network.compute_positions(), [], time.monotonic()
    for step in range(start_step + 1, stage.steps + 1):
        if step % stage.steps_per_head == 0:
            pool.append(next(heads))
        rng = np.random.default_rng(step)
        loss = _compute_step_loss(network, pool, positions, stage, rng)
        optimizers.minimize_loss(loss)
        losses.append(loss.detach())
        if step == stage.steps or time.monotonic() > checkpoint_time + _CHECKPOINT_SECONDS:
            state = {"network": network.state_dict(), "optimizers": optimizers.state_dict()}
            with write_atomically(checkpoint_path) as temporary_path:
                torch.save(state | {"step": step}, temporary_path)
            report(step, float(torch.stack(losses).mean()))
            losses, checkpoint_time = [], time.monotonic()


def compute_label_loss(logits: Tensor, classes: Tensor, is_right: Tensor) -> Tensor:
    """Sum cross-entropy, soft Dice of the classes present, and the loss of the hemisphere.

    `logits` is (voxel, class and side). Cross-entropy is unweighted, so that probabilities sum to
    unbiased volumes.
    """
    class_logits, side_logits = logits.float().split(CLASS_COUNT, -1)
    log_probabilities, classes = class_logits.log_softmax(-1), classes.long()
    correct = log_probabilities.gather(1, classes[:, None])[:, 0]
    counts = torch.bincount(classes, minlength=CLASS_COUNT)
    overlaps = correct.new_zeros(CLASS_COUNT).index_add(0, classes, correct.exp())
    dice = 2 * overlaps / (log_probabilities.exp().sum(0) + counts + 1e-6)
    is_present = counts > _MIN_DICE_VOXELS
    is_bilateral = torch.from_numpy(make_tissue_indicator(BILATERAL)).to(classes.device)[classes]
    side_loss = F.binary_cross_entropy_with_logits(
        side_logits[:, 0], is_right.float(), is_bilateral
    )
    return (
        -correct.mean()
        + _DICE_WEIGHT * ((1 - dice) * is_present).sum() / is_present.sum().clamp(min=1)
        + _SIDE_WEIGHT * side_loss
    )


def _compute_step_loss(
    network: SegmenterNetwork,
    pool: Sequence[LabeledHead],
    positions: Tensor,
    stage: Stage,
    rng: np.random.Generator,
) -> Tensor:
    boxes = [_draw_box(stage.crop_size, rng) for _ in range(stage.batch)]
    examples = [_draw_example(pool[int(rng.integers(len(pool)))], box, rng) for box in boxes]
    crops, overviews, maturities, *targets, fractions = map(
        torch.stack, zip(*examples, strict=True)
    )
    with torch.autocast("cuda", torch.bfloat16, enabled=crops.is_cuda):
        features, coarse_logits = network(crops, overviews, maturities, positions, boxes)
        logits = network.predict_logits(features.flatten(0, 3)[::_LOSS_STRIDE])
    classes, is_right = (
        rearrange(target, "b (i x) (j y) (k z) -> (b i j k) (x y z)", x=2, y=2, z=2)[::_LOSS_STRIDE]
        for target in targets
    )
    context_loss = F.cross_entropy(coarse_logits.flatten(0, 3).float(), fractions.flatten(0, 3))
    label_loss = compute_label_loss(logits.flatten(0, 3), classes.flatten(), is_right.flatten())
    return label_loss + _CONTEXT_WEIGHT * context_loss


def _draw_example(
    head: LabeledHead, box: tuple[slice, ...], rng: np.random.Generator
) -> tuple[Tensor, ...]:
    """Return the crop, overview, maturity and three targets, with random flip and contrast."""
    index, is_flipped = rng.integers(len(head.images)), rng.random() < 0.5
    if is_flipped:
        box = (slice(GRID_SHAPE[0] - box[0].stop, GRID_SHAPE[0] - box[0].start), *box[1:])
    gamma, gain = np.exp(rng.normal(0, (0.12, 0.05))).tolist()
    crop, overview = (
        gain * (image.float() + 1).clamp(min=0) ** gamma - 1
        for image in (head.images[index][box], head.overviews[index])
    )
    tensors = (
        crop,
        overview,
        head.classes[box],
        head.is_right[box] ^ is_flipped,
        head.coarse_fractions,
    )
    crop, overview, *targets = (tensor.flip(0) if is_flipped else tensor for tensor in tensors)
    return crop, overview, crop.new_tensor(head.maturity + rng.normal(0, 0.06)), *targets


def _draw_box(crop_size: int, rng: np.random.Generator) -> tuple[slice, ...]:
    box = []
    for size in GRID_SHAPE:
        max_start = max(size - crop_size, 0)
        start = np.clip(rng.normal(max_start / 2, size / 4.5), 0, max_start)
        start = CONTEXT_STRIDE * round(start / CONTEXT_STRIDE)
        box.append(slice(start, min(start + crop_size, size)))
    return tuple(box)


def _move_head(head: LabeledHead, device: torch.device) -> LabeledHead:
    # Copying releases the loader's shared memory, of which containers have little.
    return LabeledHead._make(
        [*(tensor.to(device, copy=True) for tensor in head[:5]), head.maturity]
    )


def _compute_priors(heads: Sequence[LabeledHead]) -> Tensor:
    """Return the symmetric, smoothed mean class maps of `heads`, each with a maximum of 2."""
    total = torch.stack([compute_class_fractions(head.classes, OVERVIEW_STRIDE) for head in heads])
    total = total.sum(0).cpu()
    priors = np.stack([blur_array((maps + maps.flip(0)).numpy(), 0.75) for maps in total])
    return torch.from_numpy(2 * priors / priors.max((1, 2, 3), keepdims=True).clip(1e-6))
