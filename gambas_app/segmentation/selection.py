"""Resolution of `--segmenter` to a method and its files. Does not import torch."""

import os
import shutil
from pathlib import Path
from typing import Literal, get_args

from pydantic import BaseModel, ConfigDict

from gambas_app.assets.files import ATLAS, UNET_WEIGHTS
from gambas_app.assets.published import SYNTHSEG, SYNTHSEG_ROBUST, SYNTHSEG_V1, get_home_directory
from gambas_app.errors import UsageError

SegmenterName = Literal[
    "auto", "unet", "synthseg", "synthseg-robust", "atlas", "freesurfer", "none"
]
SEGMENTER_NAMES = get_args(SegmenterName)
_BUNDLED_FILES = {"unet": UNET_WEIGHTS, "atlas": ATLAS}
TOO_YOUNG_FOR_SYNTHSEG_MONTHS = 3  # the paper found it unreliable up to this age


def is_too_young_for_synthseg(age_months: float) -> bool:
    """Return whether `age_months` is at most `TOO_YOUNG_FOR_SYNTHSEG_MONTHS`.

    Ages are compared in completed months, as they are reported: 3.5 counts as 3.
    """
    return int(age_months) <= TOO_YOUNG_FOR_SYNTHSEG_MONTHS


class Segmenter(BaseModel):
    """A segmentation method and its file. `choice` is never "auto"."""

    model_config = ConfigDict(frozen=True)

    choice: SegmenterName
    path: Path | None  # the weights file, atlas file or executable
    fast: bool = False

    @property
    def uses_atlas(self) -> bool:
        """Whether it is one of ours, which start from the atlas's registration to a whole head."""
        return self.choice in _BUNDLED_FILES

    @property
    def label(self) -> str:
        """The `seg-` entity of this segmenter's outputs."""
        return self.choice.replace("-", "") + ("fast" if self.fast else "")


def resolve_segmenter(
    choice: SegmenterName, weights: Path | None = None, *, fast: bool = False
) -> Segmenter:
    """Locate the files for `choice`. "auto" gives the network, whose labels cover every age.

    `weights` is as in `find_synthseg`, and `fast` selects SynthSeg's fast mode.
    """
    choice = "unet" if choice == "auto" else choice
    if choice == "none" or choice in _BUNDLED_FILES:
        return Segmenter(choice=choice, path=_BUNDLED_FILES.get(choice))
    if choice == "freesurfer":
        home = os.environ.get("FREESURFER_HOME")
        program = home and (
            shutil.which("mri_synthseg", path=Path(home, "bin")) or shutil.which("mri_synthseg")
        )
        if not program:
            raise UsageError(
                "mri_synthseg was not found in $FREESURFER_HOME/bin or on PATH. "
                "Set FREESURFER_HOME, or use --segmenter synthseg."
            )
        return Segmenter(choice=choice, path=Path(program), fast=fast)
    if choice == "synthseg-robust":
        path = _find_weights([SYNTHSEG_ROBUST.name], weights)
        return Segmenter(choice=choice, path=path or SYNTHSEG_ROBUST.require_path())
    synthseg = find_synthseg(weights) or Segmenter(choice=choice, path=SYNTHSEG.require_path())
    return synthseg.model_copy(update={"fast": fast})


def find_synthseg(weights: Path | None = None) -> Segmenter | None:
    """Return SynthSeg 2.0, or else 1.0; None if neither is installed.

    `weights` is its file or directory; by default $GAMBAS_HOME and $FREESURFER_HOME are searched.
    """
    path = _find_weights([SYNTHSEG.name, SYNTHSEG_V1.name], weights)
    return Segmenter(choice="synthseg", path=path) if path else None


def _find_weights(names: list[str], weights: Path | None) -> Path | None:
    """Return the first of `names` that exists. A `weights` that the user gave is never ignored."""
    if weights and not weights.is_dir():
        return weights.absolute()
    home = os.environ.get("FREESURFER_HOME")
    default_directories = [get_home_directory(), *([Path(home, "models")] if home else [])]
    directories = [weights.absolute()] if weights else default_directories
    paths = (directory / name for name in names for directory in directories)
    return next((path for path in paths if path.exists()), weights and directories[0] / names[0])
