"""The file from which a training run resumes."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from gambas_app.errors import DataError, UsageError
from gambas_app.files import write_atomically

FORMAT_VERSION = 1
# The fields whose keys in the file differ from their names.
_STORED_KEYS = {"trainer_state": "learner", "image_pools": "past_fakes"}


@dataclass
class Checkpoint:
    """The state of a run. Random draws and the learning rate follow from the recipe and `step`."""

    identity: dict[str, Any]  # the recipe and data of the run, which a resumed run must match
    step: int = 0
    trainer_state: dict[str, Any] = field(default_factory=dict)
    image_pools: list[list[Tensor]] = field(default_factory=list)  # one for each rank
    epoch_losses: dict[str, float] = field(default_factory=dict)  # sums over the epoch so far
    history: list[dict[str, float]] = field(default_factory=list)  # a row for each epoch
    starting_score: float | None = None
    best_score: float | None = None
    best_epoch: int = 0
    best_weights: dict[str, Tensor] = field(default_factory=dict)

    def save(self, path: Path) -> None:
        """Write the checkpoint to `path` atomically."""
        content = {_STORED_KEYS.get(name, name): value for name, value in vars(self).items()}
        with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
            torch.save({"format_version": FORMAT_VERSION, **content}, file)

    @classmethod
    def load(cls, path: Path) -> "Checkpoint":
        """Read `path` onto the CPU. Raise `DataError` if it is corrupt or of a newer format."""
        try:
            content = torch.load(path, map_location="cpu", weights_only=True)
            version = content.pop("format_version")
        except Exception as error:  # a corrupt pickle can raise almost any exception
            raise DataError(
                f"{path}: is not a valid checkpoint ({type(error).__name__}). Restore it, or delete it to restart the run."
            ) from error
        if version > FORMAT_VERSION:
            raise DataError(
                f"{path}: has checkpoint format {version}, but this release reads up to {FORMAT_VERSION}. "
                "Upgrade gambas-bids."
            )
        field_names = {key: name for name, key in _STORED_KEYS.items()}
        return cls(**{field_names.get(key, key): value for key, value in content.items()})

    @classmethod
    def load_or_create(cls, path: Path, identity: dict[str, Any]) -> "Checkpoint":
        """Load `path`, which must match `identity`, or create an initial state if it is absent."""
        if not path.exists():
            return cls(identity)
        saved = cls.load(path)
        if changed_keys := _list_changed_keys(saved.identity, identity):
            raise UsageError(
                f"{path}: belongs to a run that differs in {', '.join(changed_keys)}. "
                "Repeat that run's command to resume it, or give this one another --name."
            )
        return saved


def _list_changed_keys(
    saved: dict[str, Any], expected: dict[str, Any], prefix: str = ""
) -> list[str]:
    """List the keys of `saved` that differ in `expected`. New recipe keys are not differences."""
    changed_keys = []
    for key, value in saved.items():
        if isinstance(value, dict):
            changed_keys += _list_changed_keys(value, expected.get(key, {}), f"{prefix}{key}.")
        elif value != expected.get(key):
            changed_keys.append(prefix + key)
    return changed_keys
