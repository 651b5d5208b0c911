"""Training recipes: TOML files whose defaults are the paper's method. Does not import torch."""

import tomllib
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    model_validator,
)

from gambas_app.assets.files import list_shipped_recipes
from gambas_app.errors import UsageError
from gambas_app.imaging.intensity import Scaling
from gambas_app.networks.architecture import Architecture

Fraction = Annotated[float, Field(ge=0, le=1)]
MIN_ADVERSARIAL_PATCH_SIZE = 24


class _Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class Input(_Section):
    """The `input` table: intensity scaling and interpolation of the network's input."""

    scaling: Scaling = "minmax"
    interpolation: Literal["linear", "cubic"] = "linear"


class Loss(_Section):
    """The `loss` table: the weight of each loss term, and the discriminator's settings."""

    l1: NonNegativeFloat = 100
    rmse: NonNegativeFloat = 0
    small_lesions: NonNegativeFloat = 0  # extra l1 and rmse weight of simulated lesions
    outside_brain: Fraction = 1  # l1 and rmse weight of simulated skull, scalp and background
    adversarial: NonNegativeFloat = 1
    discriminator_width: PositiveInt = 64
    pool: NonNegativeInt = 50  # size of the discriminator's pool of generated images

    @property
    def is_weighted(self) -> bool:
        """Whether samples have a third channel of per-voxel loss weights."""
        return self.small_lesions > 0 or self.outside_brain < 1


class OptimizerSettings(_Section):
    """The `optimiser` table: the algorithm, the learning rate schedule and the initial weights."""

    kind: Literal["adam", "muon"] = "adam"  # muon: Muon for inner convolutions, Adam for the rest
    rate: PositiveFloat = 2e-4
    betas: tuple[Fraction, Fraction] = (0.5, 0.999)
    warmup_steps: NonNegativeInt = 0
    decay_share: Fraction = 0.5  # final fraction of the run, with linear decay to zero
    clip: NonNegativeFloat = 0  # maximum gradient norm; 0 for no limit
    imagenet: bool = True  # initialise ResViT's transformers from ImageNet's weights
    initial_sd: NonNegativeFloat = 0.02  # of the convolutions' weights; 0 for PyTorch's default


class Schedule(_Section):
    """The `schedule` table: run length, batch shape, validation and checkpoint intervals."""

    epochs: PositiveInt = 1000
    steps_per_epoch: NonNegativeInt = 0  # 0: one patch from each training pair
    batch: PositiveInt = 1  # on each device
    patch_size: Annotated[int, Field(ge=8, multiple_of=4)] = 128
    validate_every: PositiveInt = 10  # epochs
    validation_pairs: NonNegativeInt = 0  # the maximum that a validation scores; 0 for no limit
    checkpoint_seconds: NonNegativeFloat = 300
    precision: Literal["mixed", "float32"] = "mixed"
    seed: NonNegativeInt = 0


class Augmentation(_Section):
    """The `augmentation` table. Each sample receives one of the kinds that are not zero."""

    rotation_degrees: NonNegativeFloat = 15
    deformation_mm: NonNegativeFloat = 4
    flips: tuple[Literal["left-right", "front-back", "up-down"], ...] = ("left-right",)
    contrast: Fraction = 0.2
    brightness: Fraction = 0.1

    @property
    def kinds(self) -> list[str]:
        """The names of the enabled augmentations."""
        return [kind for kind, magnitude in self if magnitude]

    @property
    def is_symmetric(self) -> bool:
        """Whether all eight flips are equally probable, as test-time flip augmentation requires."""
        return self.kinds == ["flips"] and len(set(self.flips)) == 3


class Simulation(_Section):
    """The `simulation` table: the probability and properties of simulated patches."""

    share: Fraction = 0  # probability that a patch is simulated
    fused_share: Fraction = 0  # probability of an input fused from two or three planes
    denoised_share: Fraction = 0  # probability of a denoised input: sharp in plane, with bright CSF
    keep_contrast: bool = False  # the target has the input's contrast and bias
    fine_detail: bool = False  # add what label maps lack: thin sulci, vessels and small lesions
    patches_per_block: PositiveInt = 16
    patch_tries: PositiveInt = 1  # candidate crops; the one with the least background is used
    live_blocks: PositiveInt = 16  # blocks used round-robin, so that steps mix heads and scanners


class Recipe(_Section):
    """The complete, immutable settings of a training run."""

    name: str = Field(default="trained", pattern=r"^[A-Za-z0-9]+$")
    description: str = ""
    generator: Architecture = Architecture()
    input: Input = Input()
    loss: Loss = Loss()
    optimiser: OptimizerSettings = OptimizerSettings()
    schedule: Schedule = Schedule()
    augmentation: Augmentation = Augmentation()
    simulation: Simulation = Simulation()

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if self.loss.adversarial and self.schedule.patch_size < MIN_ADVERSARIAL_PATCH_SIZE:
            raise ValueError(
                f"loss.adversarial > 0 requires schedule.patch_size >= {MIN_ADVERSARIAL_PATCH_SIZE}, "
                f"but it is {self.schedule.patch_size}"
            )
        size = self.schedule.patch_size
        if self.generator.family != "gambas" and (size % 32 or size < 64):
            raise ValueError(
                f"{self.generator.family} requires a schedule.patch_size that is a multiple of 32 "
                f"and at least 64, but it is {size}"
            )
        if not (self.loss.l1 or self.loss.rmse):
            raise ValueError(
                "loss.l1 and loss.rmse are both 0, but a reconstruction loss is required"
            )
        if self.loss.small_lesions and not self.simulation.fine_detail:
            raise ValueError(
                "loss.small_lesions > 0 requires simulation.fine_detail = true, but it is false"
            )
        return self

    def with_overrides(
        self, overrides: dict[str, Any], source: str = "the command line"
    ) -> "Recipe":
        """Return a copy with `overrides` applied, which are nested like the tables of a TOML file.

        An invalid key or value raises a `UsageError` that names `source`.
        """
        content = self.model_dump()
        for key, value in overrides.items():
            merge = isinstance(value, dict) and isinstance(content.get(key), dict)
            content[key] = content[key] | value if merge else value
        try:
            return Recipe.model_validate(content)
        except ValidationError as error:
            messages = (
                f"{'.'.join(map(str, detail['loc'])) or 'recipe'}: "
                + ("unknown key" if detail["type"] == "extra_forbidden" else detail["msg"])
                for detail in error.errors()
            )
            raise UsageError(
                f"{source}: {'; '.join(messages)}. docs/training.md lists the keys."
            ) from error


def load_recipe(name_or_path: str, base: Recipe | None = None) -> Recipe:
    """Load a shipped recipe or a TOML file. Omitted keys come from `base`, or else the defaults."""
    shipped = list_shipped_recipes()
    path = shipped.get(name_or_path, Path(name_or_path))
    try:
        content = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise UsageError(
            f"{path}: {error.strerror}. Give a TOML file, or one of: {', '.join(shipped)}."
        ) from error
    except ValueError as error:
        raise UsageError(f"{path}: is not valid TOML ({error}). Correct it.") from error
    return (base or Recipe()).with_overrides(content, str(path))
