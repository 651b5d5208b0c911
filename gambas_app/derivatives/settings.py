"""settings.json: a study's methods. The first run records them and later runs follow."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, cast

from pydantic import BaseModel, ValidationError

from gambas_app.anatomy.templates import TemplateSet, resolve_templates
from gambas_app.assets.files import ATLAS, NEWBORN, UNET_WEIGHTS
from gambas_app.config import RunConfig
from gambas_app.enhancement.models import Model, resolve_model
from gambas_app.enhancement.tiling import Tiling
from gambas_app.errors import DataError, UsageError
from gambas_app.files import (
    hash_file,
    hash_values,
    lock_file,
    read_json,
    remove_partial_files,
    write_json,
)
from gambas_app.networks.architecture import Readout
from gambas_app.networks.model_info import AUTHORS_SUFFIXES
from gambas_app.segmentation.selection import (
    Segmenter,
    SegmenterName,
    find_synthseg,
    resolve_segmenter,
)
from gambas_app.versions import get_method_version

FORMAT_VERSION = 1


class StudySettings(BaseModel):
    """The content of settings.json. The field names are the file's keys."""

    format_version: int = FORMAT_VERSION
    method_version: int
    model: str
    model_sha256: str
    # Of a .pth model. Release 0.1.0 did not write this key, and always used "published".
    mamba_readout: Readout | None = None
    axis_order: str | None
    template: str
    template_sha256: str
    segmenter: SegmenterName  # "auto" only if SynthSeg is installed
    segmenter_path: Path | None  # None for a bundled file
    segmenter_sha256: str | None
    atlas_sha256: str  # of the bundled atlas, newborn fields and segmentation network
    tiling: Tiling
    planes: Literal["axial", "all"]

    def get_identity(self) -> dict[str, Any]:
        """Return what must not differ between runs, by option. Stored cache keys depend on it.

        Files may move between runs, so their hashes stand for them.
        """
        return {
            "gambas-bids version": (self.method_version, self.atlas_sha256),
            "--model": (self.model_sha256, self.axis_order),
            "--template": self.template_sha256,
            "--segmenter": (self.segmenter, self.segmenter_sha256),
            "--tiling": self.tiling,
            "--planes": self.planes,
            **({"--mamba-readout": "full"} if self.mamba_readout == "full" else {}),
        }


@dataclass(frozen=True)
class Methods:
    """The model, templates and segmenter of a run, and the `settings` that record them."""

    model: Model
    templates: TemplateSet
    segmenter: Segmenter
    synthseg: Segmenter | None  # beside one of ours: for T1w images, and further labels if "auto"
    settings: StudySettings
    weights_hashes: dict[Path, str] = field(default_factory=dict, repr=False)

    def get_weights_hash(self, segmenter: Segmenter) -> str:
        """Return the SHA-256 of the file of `segmenter`, which is read once for all scans."""
        assert segmenter.path is not None
        if segmenter.path not in self.weights_hashes:
            self.weights_hashes[segmenter.path] = hash_file(segmenter.path)
        return self.weights_hashes[segmenter.path]


def resolve_methods(config: RunConfig) -> Methods:
    """Resolve the methods in `config`. Raise `UsageError` if its output directory has others."""
    recorded = read_settings(config.output_directory)
    template_name, model_name, readout = config.template, config.model, config.mamba_readout
    segmenter_name, weights = cast(SegmenterName, config.segmenter), config.synthseg_weights
    if recorded:
        template_name = recorded.template if template_name == "auto" else template_name
        model_name = recorded.model if model_name == "auto" else model_name
        if not readout and Path(model_name).suffix in AUTHORS_SUFFIXES:
            readout = recorded.mamba_readout or "published"
        if segmenter_name in ("auto", recorded.segmenter) and not weights:
            segmenter_name, path = recorded.segmenter, recorded.segmenter_path
            weights = path if path and path.exists() else None
    templates = resolve_templates(template_name)
    model = resolve_model(model_name, templates, readout)
    is_authors_layout = model.path.suffix in AUTHORS_SUFFIXES
    segmenter = resolve_segmenter(segmenter_name, weights)
    synthseg = find_synthseg(weights) if segmenter.uses_atlas else None
    adds_synthseg = segmenter_name == "auto" and synthseg is not None
    recorded_segmenter = synthseg if synthseg and adds_synthseg else segmenter
    default_planes = "all" if model.info.fused_input else "axial"
    templates = resolve_templates(template_name, model.choice)  # "auto" depends on the model
    settings = StudySettings.model_validate(
        {
            "method_version": get_method_version(),
            "model": model.choice,
            "model_sha256": hash_file(model.path),
            "mamba_readout": model.info.architecture.readout if is_authors_layout else None,
            "axis_order": model.info.axis_order,
            "template": templates.name,
            "template_sha256": templates.compute_digest(),
            "segmenter": "auto" if adds_synthseg else segmenter.choice,
            "segmenter_path": None if recorded_segmenter.uses_atlas else recorded_segmenter.path,
            "segmenter_sha256": recorded_segmenter.path and hash_file(recorded_segmenter.path),
            "atlas_sha256": hash_values(
                [hash_file(path) for path in (ATLAS, NEWBORN, UNET_WEIGHTS)]
            ),
            "tiling": config.tiling or (recorded.tiling if recorded else "auto"),
            "planes": config.planes or (recorded.planes if recorded else default_planes),
        }
    )
    _check_same_methods(recorded, settings, config.output_directory)
    return Methods(model, templates, segmenter, synthseg, settings)


def record_settings(settings: StudySettings, output_directory: Path) -> None:
    """Write `settings` into `output_directory`, unless another job has just written the same."""
    path = _get_settings_path(output_directory)
    with lock_file(path):
        remove_partial_files(path)
        recorded = read_settings(output_directory)
        _check_same_methods(recorded, settings, output_directory)
        if recorded is None:
            write_json(path, settings.model_dump(mode="json"))


def read_settings(output_directory: Path) -> StudySettings | None:
    """Return the settings of `output_directory`; None before its first `participant` run."""
    path = _get_settings_path(output_directory)
    if not path.exists():
        return None
    content = read_json(path)
    if content.get("format_version", 0) > FORMAT_VERSION:
        raise DataError(f"{path}: has a newer format. Upgrade gambas-bids to read it.")
    try:
        return StudySettings.model_validate(content)
    except ValidationError as error:
        raise DataError(
            f"{path}: is damaged. Restore it, or use a new output directory."
        ) from error


def _get_settings_path(output_directory: Path) -> Path:
    return output_directory / "records" / "settings.json"


def _check_same_methods(
    recorded: StudySettings | None, requested: StudySettings, output_directory: Path
) -> None:
    expected, actual = (recorded or requested).get_identity(), requested.get_identity()
    if changed := [name for name in expected | actual if actual.get(name) != expected.get(name)]:
        raise UsageError(
            f"{output_directory}: was started with another {' and '.join(changed)} (see "
            f"{_get_settings_path(output_directory)}). A study must not mix methods: give a new "
            "output directory, or return to the recorded methods."
        )
