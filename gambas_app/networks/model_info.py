"""Model file metadata. Does not import torch, so that planning can read it."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from safetensors import SafetensorError, safe_open

from gambas_app.errors import DataError
from gambas_app.imaging.intensity import Scaling
from gambas_app.networks.architecture import PUBLISHED, Architecture

FORMAT_VERSION = 1
METADATA_KEY = "gambas-bids"
AUTHORS_SUFFIXES = (".pth", ".pt")


class ModelInfo(BaseModel):
    """The metadata stored in a model file: architecture, preprocessing and training data."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    format_version: int = FORMAT_VERSION
    name: str = Field(pattern=r"^[A-Za-z0-9]+$")  # the `desc-` entity of the model's outputs
    architecture: Architecture
    scaling: Scaling
    interpolation: Literal["linear", "cubic"]
    axis_order: str | None = Field(pattern=r"^[RLAPSI]{3}$")  # None: use the template's
    age_range_months: tuple[float, float] | None
    fused_input: bool = False  # trained on volumes fused from several planes
    mirrored: bool = False  # test-time flip augmentation: average the outputs of two passes
    restoring: bool = False  # apply data consistency; the model must preserve the input contrast
    trained_on: str = ""
    seen_scans: tuple[str, ...] = ()  # hashes of the training and validation subjects' scans

    def get_flip_axes(self) -> Sequence[tuple[int, ...]]:
        """Return the axes to flip in each pass over a patch."""
        return [(), (0, 1, 2)] if self.mirrored else [()]


PUBLISHED_INFO = ModelInfo(
    name="gambas",
    architecture=PUBLISHED,
    scaling="minmax",
    interpolation="linear",
    axis_order=None,
    age_range_months=(1, 36),
    trained_on="real pairs of 64 mT and 3 T scans (137 for the model in Baljer et al., MIDL 2025)",
)
# A state dict in the authors' layout records nothing about its training data.
AUTHORS_LAYOUT_INFO = PUBLISHED_INFO.model_copy(
    update={"age_range_months": None, "trained_on": "data that its file does not record"}
)


def read_model_info(path: Path) -> ModelInfo:
    """Read the metadata of the model file at `path`, or raise `DataError` if it is invalid."""
    check_weights_file(path)
    if path.suffix in AUTHORS_SUFFIXES:
        return AUTHORS_LAYOUT_INFO
    try:
        with safe_open(path, "numpy") as file:
            metadata_json = (file.metadata() or {}).get(METADATA_KEY, "")
    except (SafetensorError, OSError) as error:
        raise DataError(
            f"{path}: is a truncated or invalid safetensors file ({error}). Copy it again."
        ) from error
    version = re.search(r'"format_version":\s*(\d+)', metadata_json)
    if version and int(version[1]) > FORMAT_VERSION:
        raise DataError(
            f"{path}: has model format {version[1]}, but the newest supported is {FORMAT_VERSION}. "
            "Upgrade gambas-bids to read it."
        )
    try:
        return ModelInfo.model_validate_json(metadata_json)
    except ValidationError as error:
        raise DataError(
            f"{path}: has no valid {METADATA_KEY} metadata. "
            "Use a model written by `gambas-bids train`, or a .pth in the GAMBAS authors' layout."
        ) from error


def check_weights_file(path: Path) -> None:
    """Raise `DataError` if `path` is unreadable or is a Git LFS pointer."""
    try:
        with path.open("rb") as file:
            header = file.read(32)
    except OSError as error:
        raise DataError(f"{path}: cannot be read ({error.strerror}). Check the path.") from error
    if header.startswith(b"version https://git-lfs"):
        raise DataError(f"{path}: is a Git LFS pointer, not the weights. Run `git lfs pull`.")
