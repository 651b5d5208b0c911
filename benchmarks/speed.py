"""Each fast path against its baseline, with peak memory. Run it on an idle machine.

python benchmarks/speed.py [CASE ...] [--device cuda]

Every measurement runs in a new process, after a warm-up that compiles the kernels. Each `time_*`
function takes the input `directory`, an `engine` and a `device`, and returns seconds. Its docstring
is its row label.
"""

import argparse
import itertools
import multiprocessing
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext, suppress
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from synthetic_inputs import AUTHORS_GRID, simulate_infant_scan, write_published_weights

from gambas_app.enhancement.enhancer import Enhancer
from gambas_app.enhancement.models import resolve_model
from gambas_app.networks.generator import Generator
from gambas_app.networks.selective_scan import run_portable_scan, run_selective_scan
from gambas_app.segmentation.synthseg import SynthSegSegmenter
from gambas_app.training.recipe import Recipe
from gambas_app.training.trainer import Trainer

REPEAT_COUNT = 3


def measure_median_seconds(function):
    """Return the median wall time of `REPEAT_COUNT` calls to `function`."""
    times = []
    for _ in range(REPEAT_COUNT):
        start_time = time.perf_counter()
        function()
        times.append(time.perf_counter() - start_time)
    return np.median(times)


def load_enhancer(directory, engine, device):
    """Load the seeded full-size generator in `directory` for `engine` on `device`."""
    model = resolve_model(str(directory / "latest_net_G.pth"), None, "published")
    return Enhancer.load(model, engine, device)


def warm_up_enhancer(enhancer):
    """Run `enhancer` on one small patch to compile its kernels, and return it."""
    enhancer.network.to(enhancer.device)
    with torch.no_grad():
        enhancer._run_patch(torch.zeros(32, 32, 32, device=enhancer.device), enhancer.tries_float16)
    return enhancer


class _StopInferenceError(Exception):
    """Aborts inference when enough patches have been timed."""


def measure_patch_seconds(enhancer, data):
    """Return `enhancer`'s median seconds per patch after the first, and the patch count of `data`.

    The patches are those of the authors' tiling.
    """
    times, counts = [], []

    def record_progress(completed, count):
        times.append(time.perf_counter())
        counts.append(count)
        if completed > REPEAT_COUNT:
            raise _StopInferenceError

    with suppress(_StopInferenceError):
        enhancer.enhance_array(data, "reference", record_progress)
    return np.median(np.diff(times)), counts[0]


def time_generator(directory, engine, device):
    """Full-size generator, one 128-cube"""
    data = np.random.default_rng(0).random(AUTHORS_GRID.shape, np.float32)
    enhancer = warm_up_enhancer(load_enhancer(directory, engine, device))
    return measure_patch_seconds(enhancer, data)[0]


def time_infant(directory, engine, device):
    """A 6-month-old on a 144x256x256 grid, with loading the model (baseline: patches only)"""
    data = np.load(directory / "infant.npy")
    if engine == "plain":
        return np.prod(
            measure_patch_seconds(warm_up_enhancer(load_enhancer(directory, engine, device)), data)
        )
    warm_up_enhancer(load_enhancer(directory, engine, device))
    return measure_median_seconds(
        lambda: load_enhancer(directory, engine, device).enhance_array(data)
    )


def time_infant_tf32(directory, engine, device):
    """The 6-month-old, with the baseline in TF32, which is PyTorch's default on a GPU"""
    with mock.patch("gambas_app.enhancement.enhancer.disable_tf32", nullcontext):
        return time_infant(directory, engine, device)


def time_infant_loaded(directory, engine, device):
    """The 6-month-old, with the baseline in TF32 and both models preloaded"""
    if engine == "plain":
        return time_infant_tf32(directory, engine, device)
    enhancer = warm_up_enhancer(load_enhancer(directory, engine, device))
    data = np.load(directory / "infant.npy")
    return measure_median_seconds(lambda: enhancer.enhance_array(data))


def time_synthseg(directory, engine, device):
    """SynthSeg 2.0's network, both passes, 160x192x160"""
    segmenter = SynthSegSegmenter.load(directory / "synthseg_2.0.h5", engine=engine, device=device)
    segmenter.predict_posteriors(torch.rand(32, 32, 32))
    return measure_median_seconds(lambda: segmenter.predict_posteriors(torch.rand(160, 192, 160)))


def time_scan(directory, engine, device):
    """Selective scan, forward and backward, 32768 tokens of 512 channels"""

    def run_scan(token_count):
        shapes = [*((1, token_count, n) for n in (512, 512, 16, 16)), (512, 16)]
        x, dt, b, c, a = (torch.rand(s, device=device, requires_grad=True) for s in shapes)
        function = run_selective_scan if engine == "fast" else run_portable_scan
        function(x, 0.1 * dt, -a, b, c).sum().backward()
        assert a.grad is not None
        a.grad.cpu()  # synchronises with the GPU

    run_scan(64)
    return measure_median_seconds(lambda: run_scan(32768))


def time_step(directory, engine, device):
    """A training step of the paper's size, mixed precision against float32"""
    recipe = Recipe().with_overrides(
        {"schedule": {"precision": "mixed" if engine == "fast" else "float32"}}
    )
    trainer = Trainer(Generator(recipe.generator), recipe, torch.device(device))
    batch, rng = torch.rand(1, 2, 128, 128, 128, device=device), np.random.default_rng(0)
    trainer.train_batch(batch, rng)
    return measure_median_seconds(lambda: trainer.train_batch(batch, rng))


GPU_CASES = (time_infant_tf32, time_infant_loaded, time_step)
CASES = {
    case.__name__.removeprefix("time_"): case
    for case in (time_generator, time_infant, *GPU_CASES, time_synthseg, time_scan)
}


def measure_case(name, *arguments):
    """Return the seconds of case `name` on `arguments`, and this process's peak RSS in GiB."""
    return CASES[name](*arguments), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def write_inputs(directory):
    """Write the seeded weights and the simulated scan to `directory`."""
    write_published_weights(directory)
    np.save(directory / "infant.npy", simulate_infant_scan(6).data)


def run_in_subprocess(function, *arguments):
    """Return `function(*arguments)`, evaluated in a spawned process."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=", ".join(CASES))
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    default_cases = [
        name for name, case in CASES.items() if case not in GPU_CASES or arguments.device != "cpu"
    ]
    print(f"{torch.get_num_threads()} threads, {torch.backends.cpu.get_cpu_capability()}")
    print("work | baseline | ours | ratio")
    with tempfile.TemporaryDirectory() as directory:
        # A child inherits its parent's peak RSS, so keep this process small.
        run_in_subprocess(write_inputs, Path(directory))
        for name in arguments.cases or default_cases:
            plain, fast = (
                run_in_subprocess(measure_case, name, Path(directory), engine, arguments.device)
                for engine in ("plain", "fast")
            )
            cells = itertools.starmap("{:.4g} s, {:.1f} GB".format, (plain, fast))
            print(CASES[name].__doc__, *cells, f"{plain[0] / fast[0]:.1f}", sep=" | ", flush=True)


if __name__ == "__main__":
    main()
