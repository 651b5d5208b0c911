"""What both commands share: argument types, the process's environment, and how errors end it."""

import argparse
import logging
import math
import os
import re
import signal
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NoReturn

import platformdirs

from gambas_app import __version__
from gambas_app.errors import GambasError, InterruptedRunError, UsageError

# Also in `segmentation.selection`, whose imports would slow `--help`.
SEGMENTERS = ("auto", "unet", "synthseg", "synthseg-robust", "atlas", "freesurfer", "none")


class Parser(argparse.ArgumentParser):
    """Exits with the BIDS Apps status for a usage error, and without the usage text."""

    def error(self, message: str) -> NoReturn:
        self.exit(UsageError.exit_code, f"{self.prog}: {message}\nSee `{self.prog} --help`.\n")


def parse_path(text: str) -> Path:
    """Return `text` as an absolute path."""
    return Path(text).expanduser().absolute()


def parse_positive_int(text: str) -> int:
    """Return `text` as an integer of 1 or more."""
    if not text.isdigit() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"'{text}' is not a whole number above 0")
    return int(text)


def parse_non_negative_float(text: str) -> float:
    """Return `text` as a finite number of 0 or more."""
    with suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"'{text}' is not a number of 0 or more")


def parse_gigabytes(text: str) -> float:
    """Return the size `text` in GB. As in NiPreps, a bare number is megabytes."""
    match = re.fullmatch(r"(\d+\.?\d*) ?([MGT]?)(?:I?B)?", text.upper())
    size = float(match[1]) * 1024.0 ** {"G": 0, "T": 1}.get(match[2], -1) if match else 0
    if size < 1:
        raise argparse.ArgumentTypeError(
            f"'{text}' is not a size of 1 GB or more, such as 8G or 8000"
        )
    return size


def add_version(parser: argparse.ArgumentParser) -> None:
    """Add --version to `parser`."""
    parser.add_argument("--version", action="version", version=f"gambas-bids {__version__}")


def add_model_options(group: Any) -> None:
    """Add --model, --mamba-readout, --template and --tiling to the parser or argument `group`."""
    group.add_argument(
        "--model", default="auto", help="auto, published, starter, or a .safetensors or .pth file"
    )
    group.add_argument(
        "--mamba-readout",
        choices=("published", "full"),
        help="how a .pth was trained: full since the GAMBAS authors' commit fa2e675, else published",
    )
    group.add_argument(
        "--template",
        default="auto",
        help="auto, MNIInfant, starter, authors, or a file or directory. Append +authors for the "
        "GAMBAS authors' pose and grid, as auto does for the published model",
    )
    group.add_argument(
        "--tiling",
        choices=("auto", "reference"),
        help="the fewest patches that cover the head (default), or the authors' schedule",
    )


def add_segmenter_options(group: Any, choices: Sequence[str] = SEGMENTERS) -> None:
    """Add --segmenter, with `choices`, and --synthseg-weights to the parser or argument `group`."""
    group.add_argument(
        "--segmenter",
        choices=choices,
        default="auto",
        help="auto is unet; a study also gets SynthSeg's labels over 3 months, if it is installed",
    )
    group.add_argument(
        "--synthseg-weights",
        type=parse_path,
        metavar="PATH",
        help="SynthSeg's .h5 file, or its directory",
    )


def add_device_options(group: Any) -> None:
    """Add --engine and --device to the parser or argument `group`."""
    group.add_argument(
        "--engine",
        choices=("fast", "plain"),
        default="fast",
        help="plain runs ordinary float32 modules",
    )
    group.add_argument("--device", default="auto", help="auto, cpu, cuda, cuda:N or mps")


def run_command(
    parser: argparse.ArgumentParser,
    argv: Sequence[str] | None,
    command: Callable[[argparse.Namespace], int],
) -> int:
    """Parse `argv` with `parser`, and run `command`. An error becomes a message and an exit status."""
    arguments = parser.parse_args(argv)
    logging.basicConfig(format="%(message)s", level=logging.WARNING)
    previous_handler = signal.signal(signal.SIGTERM, _handle_sigterm)
    try:
        with _configure_environment():
            return command(arguments)
    except GambasError as error:
        print(f"{parser.prog}: {error}", file=sys.stderr)
        return error.exit_code
    except _Terminated:
        print(f"{parser.prog}: Stopped by SIGTERM. The same command resumes.", file=sys.stderr)
        return InterruptedRunError.exit_code
    except KeyboardInterrupt:
        print(f"{parser.prog}: Stopped. The same command resumes.", file=sys.stderr)
        return 130
    finally:
        signal.signal(signal.SIGTERM, previous_handler)


class _Terminated(BaseException):
    pass


def _handle_sigterm(*_: object) -> NoReturn:
    raise _Terminated


@contextmanager
def _configure_environment() -> Iterator[None]:
    # NumPy's products are small here, and its threads would compete with torch's and with workers.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # huge pages for torch's large tensors
    cache = platformdirs.user_cache_path()
    existing_parent = next(filter(os.path.exists, (cache, *cache.parents)))
    if os.access(existing_parent, os.W_OK):
        yield
        return
    # A read-only home: Matplotlib, Numba and torch each need a directory for their caches.
    with tempfile.TemporaryDirectory(
        prefix="gambas-cache-", ignore_cleanup_errors=True
    ) as directory:
        for name in (
            "MPLCONFIGDIR",
            "NUMBA_CACHE_DIR",
            "TORCHINDUCTOR_CACHE_DIR",
            "TRITON_CACHE_DIR",
            "NIPYPE_CONFIG_DIR",
        ):
            os.environ.setdefault(name, directory)
        yield
