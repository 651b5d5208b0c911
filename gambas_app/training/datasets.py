"""Training patches and simulated blocks, seeded by index so that a run can resume at any step."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np
from nibabel import orientations
from torch.utils.data import Dataset

from gambas_app.training.recipe import Recipe

BACKGROUND = -1.0
_FOREGROUND_THRESHOLD = -0.9
# Keys of independent random streams. Resuming a checkpoint depends on their values.
_PATCH_STREAM, _BLOCK_STREAM, _SHUFFLE_STREAM, STEP_STREAM = range(4)


class BlockSimulator(Protocol):
    """The part of `Simulator` that the datasets use."""

    @property
    def sources(self) -> Sequence[object]:
        """The heads that blocks are simulated from."""

    def simulate_block(self, rng: np.random.Generator) -> np.ndarray:
        """Return a block of shape (channel, n, n, n), determined by `rng`."""


@dataclass
class BlockDataset(Dataset[np.ndarray]):
    """An unbounded sequence of simulated blocks, determined by `seed`, `rank` and the index."""

    simulator: BlockSimulator
    seed: int
    rank: int

    def __getitem__(self, index: int) -> np.ndarray:
        rng = np.random.default_rng([self.seed, _BLOCK_STREAM, self.rank, index])
        return self.simulator.simulate_block(rng)


class PatchDataset(Dataset[np.ndarray]):
    """An unbounded sequence of patches, determined by the recipe's seed, `rank` and the index.

    `pairs` are `.npy` files of [input, target] in RAS order, scaled for the network. A patch comes
    from `simulator` with probability `recipe.simulation.share`, or always if `pairs` is empty.
    It has shape (channel, n, n, n) in `axis_order`. The channels are input and target, then each
    voxel's weight if the loss is weighted.
    """

    def __init__(
        self,
        recipe: Recipe,
        pairs: Sequence[Path],
        simulator: BlockSimulator | None,
        *,
        axis_order: str = "RAS",
        rank: int = 0,
        world_size: int = 1,
    ) -> None:
        self.recipe, self.pairs, self.axis_order = recipe, pairs, axis_order
        self.rank, self.world_size = rank, world_size
        self.source_count = len(pairs or (simulator.sources if simulator else ()))
        self.simulation_probability = recipe.simulation.share if pairs else 1.0
        # `open_batch_loader` substitutes a cache, so that each block is simulated only once.
        self.blocks: Dataset[np.ndarray] | None = None
        if simulator and self.simulation_probability:
            self.blocks = BlockDataset(simulator, recipe.schedule.seed, rank)
        spatial = orientations.ornt_transform(
            orientations.axcodes2ornt("RAS"), orientations.axcodes2ornt(axis_order)
        )
        # The channel axis stays first.
        self._orientation = np.array([(0, 1), *((axis + 1, flip) for axis, flip in spatial)])

    def __getitem__(self, index: int) -> np.ndarray:
        rng = self._make_rng(_PATCH_STREAM, self.rank, index)
        block_index = self._draw_block_index(index, rng)
        if block_index is not None and self.blocks is not None:
            patch = self._crop_patch(
                self.blocks[block_index], self.recipe.simulation.patch_tries, rng
            )
        else:
            patch = self._crop_patch(self._load_pair(index), 1, rng)
            if self.recipe.loss.is_weighted:
                patch = np.concatenate([patch, np.ones_like(patch[:1])])
        return orientations.apply_orientation(patch, self._orientation)

    def iterate_block_indices(self, patch_indices: Iterable[int]) -> Iterator[int]:
        """Yield the index of each block that `patch_indices` use, once, in order of first use."""
        seen: set[int] = set()
        for index in patch_indices:
            rng = self._make_rng(_PATCH_STREAM, self.rank, index)
            block_index = self._draw_block_index(index, rng)
            if block_index is not None and block_index not in seen:
                seen.add(block_index)
                yield block_index

    def _make_rng(self, *key: int) -> np.random.Generator:
        return np.random.default_rng([self.recipe.schedule.seed, *key])

    def _draw_block_index(self, index: int, rng: np.random.Generator) -> int | None:
        """Return the block that patch `index` is cropped from, or None if it is from a pair.

        Patches cycle through a window of `live_blocks` blocks, which advances at a constant rate.
        """
        if rng.random() >= self.simulation_probability or self.blocks is None:
            return None
        settings = self.recipe.simulation
        window_start = int(index * self.simulation_probability / settings.patches_per_block)
        return window_start + index % settings.live_blocks

    def _load_pair(self, index: int) -> np.ndarray:
        epoch, position = divmod(index * self.world_size + self.rank, len(self.pairs))
        order = self._make_rng(_SHUFFLE_STREAM, epoch).permutation(len(self.pairs))
        return np.load(self.pairs[order[position]], mmap_mode="r")

    def _crop_patch(
        self, images: np.ndarray, candidate_count: int, rng: np.random.Generator
    ) -> np.ndarray:
        """Of `candidate_count` random crops, return the one with the most foreground, padded."""
        size = self.recipe.schedule.patch_size

        def draw_crop() -> np.ndarray:
            starts = [rng.integers(max(n - size, 0) + 1) for n in images.shape[1:]]
            return images[:, *(slice(start, start + size) for start in starts)]

        patch = max(
            (draw_crop() for _ in range(candidate_count)),
            key=lambda crop: np.mean(crop[1, ::4, ::4, ::4] > _FOREGROUND_THRESHOLD),
        )
        padding = [(0, 0), *((0, size - n) for n in patch.shape[1:])]
        return np.pad(patch, padding, constant_values=BACKGROUND) if np.any(padding) else patch
