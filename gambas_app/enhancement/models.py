"""Resolution of `--model` to a weights file and its metadata. Does not import torch."""

import math
from pathlib import Path

from pydantic import BaseModel, ConfigDict

from gambas_app.anatomy.templates import TemplateSet
from gambas_app.assets.files import STARTER_MODEL
from gambas_app.assets.published import AUTHORS_TEMPLATE, GAMBAS_WEIGHTS
from gambas_app.errors import UsageError
from gambas_app.files import hash_file
from gambas_app.imaging.loading import open_image, read_grid
from gambas_app.imaging.scan import Flags
from gambas_app.networks.architecture import Readout
from gambas_app.networks.model_info import (
    AUTHORS_SUFFIXES,
    PUBLISHED_INFO,
    ModelInfo,
    check_weights_file,
    read_model_info,
)

_EARLY_TERM_MONTHS = -0.7
STARTER_ADVICE = (
    "The starter model was trained on simulated heads only. "
    "`gambas-tools fetch` downloads the published GAMBAS, SynthSeg and MNIInfant."
)


class Model(BaseModel):
    """A generator's weights file and metadata."""

    model_config = ConfigDict(frozen=True)

    choice: str  # the `--model` value that selects this model
    path: Path
    info: ModelInfo

    def check_age_range(self, age_months: float | None) -> Flags:
        """Return the `age-range` flag if `age_months` is outside the model's training range."""
        min_age, max_age = self.info.age_range_months or (0, math.inf)
        # A range from birth includes every term baby, from 37 postmenstrual weeks.
        if age_months is None or (min_age or _EARLY_TERM_MONTHS) <= age_months < max_age + 1:
            return {}
        comparison = "younger" if age_months < min_age else "older"
        return {
            "age-range": f"At {age_months:.1f} months this subject is {comparison} than the model's "
            f"range of {min_age:.3g} to {max_age:.3g} months."
        }


def resolve_model(
    choice: str, templates: TemplateSet | None, mamba_readout: Readout | None = None
) -> Model:
    """Resolve `choice`, which is "auto", "published", "starter" or a path, to a model.

    A model that records no axis order takes it from the single template in `templates`. If
    `templates` is None, arrays are used in their stored order and no axis order is needed.
    `mamba_readout` is required for a .pth other than the fetched one, and must agree with any other
    model's own.
    """
    if choice == "auto":
        is_fetched = GAMBAS_WEIGHTS.path.exists() and AUTHORS_TEMPLATE.path.exists()
        choice = "published" if is_fetched else "starter"
    if choice == "published":
        path, info, template_path = (
            GAMBAS_WEIGHTS.require_path(),
            PUBLISHED_INFO,
            AUTHORS_TEMPLATE.require_path(),
        )
        check_weights_file(path)
        info = _apply_readout(path, info, mamba_readout)
    else:
        path = STARTER_MODEL if choice == "starter" else Path(choice).absolute()
        choice, info = choice if choice == "starter" else str(path), read_model_info(path)
        info = _apply_readout(path, info, mamba_readout)
        if info.axis_order or templates is None:
            return Model(choice=choice, path=path, info=info)
        single_template_path = (
            templates.templates[0].path if len(templates.templates) == 1 else None
        )
        if single_template_path is None:
            raise UsageError(
                f"{path}: does not record the axis order that it was trained in. "
                "Specify its training template: --template FILE, or authors."
            )
        template_path = single_template_path
    axis_order = read_grid(open_image(template_path)).axis_order
    return Model(choice=choice, path=path, info=info.model_copy(update={"axis_order": axis_order}))


def _apply_readout(path: Path, info: ModelInfo, mamba_readout: Readout | None) -> ModelInfo:
    """Return `info` with `mamba_readout` if the file at `path` does not determine its read-out."""
    if path.suffix not in AUTHORS_SUFFIXES or _is_fetched_release(path):
        if mamba_readout not in (None, info.architecture.readout):
            raise UsageError(
                f"{path}: was trained with the {info.architecture.readout} read-out, but "
                f"--mamba-readout is {mamba_readout}. Omit that option."
            )
        return info
    if mamba_readout is None:
        raise UsageError(
            f"{path}: does not record its Mamba read-out, and the wrong one gives a wrong image. "
            "Give --mamba-readout full if it was trained with the GAMBAS authors' code from commit "
            "fa2e675 (16 November 2026) on, or --mamba-readout published for earlier code, "
            "including release v1.0."
        )
    architecture = info.architecture.model_copy(update={"readout": mamba_readout})
    return info.model_copy(update={"architecture": architecture})


def _is_fetched_release(path: Path) -> bool:
    release_path = GAMBAS_WEIGHTS.path
    return release_path.exists() and (
        path.samefile(release_path) or hash_file(path) == hash_file(release_path)
    )
