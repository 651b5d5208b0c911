"""Seeded training data that is quick to generate and the same on every machine."""

import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np


@dataclass
class StubSimulator:
    """Returns blocks of noise. With `log_path`, it appends a line that describes each call."""

    sources: tuple = (None,)
    log_path: Path | None = None

    def simulate_block(self, rng):
        block = rng.uniform(-1.5, 1, (2, 12, 12, 12)).astype(np.float32)
        if self.log_path:
            is_mapped = isinstance(self.sources[0], np.memmap)
            with self.log_path.open("a") as file:
                print(os.getpid(), block.sum(), is_mapped, file=file)
        return block


def write_noise_pairs(directory, shape=(26, 28, 30), count=3):
    """Write `count` pairs of `shape`, whose target is a function of the input, and return the paths."""
    paths = [directory / f"pair-{index}.npy" for index in range(count)]
    for index, path in enumerate(paths):
        image = np.random.default_rng(index).uniform(-1, 1, shape)
        np.save(path, np.stack([image, (image + np.roll(image, 1, 0)) / 2]).astype(np.float16))
    return paths
