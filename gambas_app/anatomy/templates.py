"""Sets of age-specific T2w templates: rendered from the atlas, downloaded or user-supplied."""

from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from pydantic import BaseModel, ConfigDict, ValidationError

from gambas_app.anatomy import growth
from gambas_app.anatomy.atlas import load_atlas
from gambas_app.anatomy.newborn import sample_newborn_signal
from gambas_app.anatomy.shape import HeadShape, compute_head_warp
from gambas_app.anatomy.tissues import BRAIN_TISSUE
from gambas_app.assets import published
from gambas_app.assets.files import ATLAS
from gambas_app.errors import DataError
from gambas_app.files import hash_file, hash_values, read_json, write_json
from gambas_app.imaging.loading import open_image
from gambas_app.imaging.scan import read_head_grid
from gambas_app.imaging.volume import Grid, Volume

_AUTHORS_SUFFIX = "+authors"
FORMAT_VERSION = 1
INDEX_FILENAME = "templates.json"
STARTER_AGES = (-2, -1, 0, 1, 2, 3, 4.5, 6, 9, 12, 18, 24, 36, growth.ADULT_MONTHS)
_ADULT_FOV_MM = np.array([184, 224, 192])
_FOV_CENTER_MM = np.array([0, 4, -6])
_LARGE_VENTRICLE_LOG_RATIO = 2.0


class Template(BaseModel):
    """A T2w template for ages from `youngest_months` to `oldest_months`."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    name: str
    youngest_months: float
    oldest_months: float
    path: Path | None = None  # None: rendered from the atlas


class TemplateSet(BaseModel):
    """The templates of one `--template` value, from which a scan's age selects one."""

    model_config = ConfigDict(frozen=True)

    name: str  # the value of `--template`
    templates: tuple[Template, ...]
    # A template that gives every age its pose and grid. The age's template then guides the fit.
    target_path: Path | None = None

    def get_space_path(self, age_months: float) -> Path | None:
        """Return the template that defines the aligned space at `age_months`; None for the atlas."""
        return self.target_path or self.select_for_age(age_months).path

    def select_for_age(self, age_months: float) -> Template:
        """Return the template whose range contains `age_months`, or else the nearest one.

        An age on the boundary of two ranges selects the older template.
        """
        return min(
            reversed(self.templates),
            key=lambda template: max(
                template.youngest_months - age_months, age_months - template.oldest_months, 0
            ),
        )

    def compute_digest(self) -> str:
        """Hash the age range and file content of every template, and the target's content."""
        digest = hash_values(
            [
                (
                    template.youngest_months,
                    template.oldest_months,
                    hash_file(template.path or ATLAS),
                )
                for template in self.templates
            ]
        )
        return hash_values(digest, hash_file(self.target_path)) if self.target_path else digest


STARTER = TemplateSet(
    name="starter",
    templates=tuple(
        Template(
            name="starter, adult" if age == growth.ADULT_MONTHS else f"starter, {age:g} months",
            youngest_months=age,
            oldest_months=age,
        )
        for age in STARTER_AGES
    ),
)


def resolve_templates(choice: str, model_choice: str | None = None) -> TemplateSet:
    """Return the validated templates for `choice`, a value of `--template`.

    "auto" selects MNIInfant if all its cohorts are installed, and the starter set otherwise. The
    suffix "+authors" makes the authors' template the target; "auto" implies it if `model_choice`,
    a resolved `--model`, is "published", which was trained in that pose and on that grid.
    """
    if choice.endswith(_AUTHORS_SUFFIX) or (choice, model_choice) == ("auto", "published"):
        return _add_authors_target(resolve_templates(choice.removesuffix(_AUTHORS_SUFFIX)))
    cohorts = published.list_mniinfant_files()
    if choice == "auto":
        choice = "MNIInfant" if all(file.path.exists() for file in cohorts.values()) else "starter"
    if choice == "starter":
        return STARTER
    if choice == "MNIInfant":
        templates = [
            Template(
                name=f"MNIInfant, cohort {cohort}",
                youngest_months=min_months,
                oldest_months=max_months,
                path=file.require_path(),
            )
            for (cohort, min_months, max_months), file in cohorts.items()
        ]
    else:
        path = (
            published.AUTHORS_TEMPLATE.require_path()
            if choice == "authors"
            else Path(choice).absolute()
        )
        choice = choice if choice == "authors" else str(path)
        if not path.exists():
            raise DataError(
                f"{path}: does not exist. --template takes auto, MNIInfant, starter, authors, "
                "a NIfTI file, or a directory created by `gambas-bids template`."
            )
        single_template = Template(name=path.name, youngest_months=0, oldest_months=0, path=path)
        templates = _read_template_index(path) if path.is_dir() else [single_template]
    for template in templates:
        assert template.path is not None
        read_head_grid(open_image(template.path))
    return TemplateSet(name=choice, templates=tuple(templates))


def _add_authors_target(guides: TemplateSet) -> TemplateSet:
    (target,) = resolve_templates("authors").templates
    return TemplateSet(
        name=guides.name + _AUTHORS_SUFFIX,
        templates=tuple(
            guide.model_copy(update={"name": f"the GAMBAS authors' via {guide.name}"})
            for guide in guides.templates
        ),
        target_path=target.path,
    )


def write_template_index(directory: Path, templates: list[Template]) -> None:
    """Write the index of `templates` to `directory`, to which their paths must be relative."""
    entries = [template.model_dump(mode="json") for template in templates]
    write_json(directory / INDEX_FILENAME, {"format_version": FORMAT_VERSION, "templates": entries})


def _read_template_index(directory: Path) -> list[Template]:
    index_path = directory / INDEX_FILENAME
    remedy = "Use a directory created by `gambas-bids template`, or one NIfTI file."
    if not index_path.exists():
        raise DataError(f"{directory}: has no {INDEX_FILENAME}. {remedy}")
    content = read_json(index_path)
    try:
        if content["format_version"] > FORMAT_VERSION:
            raise DataError(
                f"{index_path}: has a newer format (version {content['format_version']}, expected "
                f"at most {FORMAT_VERSION}). Upgrade gambas-bids to read it."
            )
        first, *rest = content["templates"]
        return [Template(**entry | {"path": directory / entry["path"]}) for entry in (first, *rest)]
    except (ValidationError, KeyError, TypeError, ValueError) as error:
        raise DataError(f"{index_path}: is not a valid template index. {remedy}") from error


class AgeTemplate(NamedTuple):
    """The atlas at the physical size of an age, with the world origin at the brain's centre."""

    image: Volume
    brain: Volume  # intracranial probability
    atlas_points: np.ndarray  # each voxel's world coordinates in the atlas, (i, j, k, 3)


def make_starter_grid(age_months: float, spacing: float = 1.0) -> Grid:
    """Return the starter template's grid for `age_months`, with `spacing` in mm."""
    relative_size = growth.get_relative_size(age_months)
    shape = 4 * np.ceil(
        _ADULT_FOV_MM * (relative_size + 0.12 * (1 - relative_size)) / spacing / 4
    ).astype(int)
    return Grid.from_center(np.rint(relative_size * _FOV_CENTER_MM), tuple(shape.tolist()), spacing)


def render_age_template(
    age_months: float, spacing: float | None = None, has_large_ventricles: bool = False
) -> AgeTemplate:
    """Render the atlas with the size, shape and T2w contrast of `age_months`, at `spacing` mm.

    The default spacing is 2 mm for an adult and scales with head size, which keeps the number of
    voxels in the head constant. `has_large_ventricles` gives it hydrocephalus.
    """
    return _render_cached(age_months, spacing, has_large_ventricles)


@lru_cache(maxsize=6)
def _render_cached(
    age_months: float, spacing: float | None, has_large_ventricles: bool
) -> AgeTemplate:
    atlas = load_atlas()
    grid = make_starter_grid(age_months, spacing or 2 * growth.get_relative_size(age_months))
    head_points = grid.get_points() / np.float32(growth.get_relative_size(age_months))
    shape = HeadShape.for_age(age_months)
    if has_large_ventricles:
        shape = shape.with_enlarged_ventricles(_LARGE_VENTRICLE_LOG_RATIO)
    points = compute_head_warp(atlas, shape).map_to_source(head_points)
    image = atlas.map_tissue_values(growth.get_t2w_intensities(age_months)).sample_at(points)
    brain_tissue = atlas.map_tissue_values(BRAIN_TISSUE).sample_at(points)
    image *= np.exp(brain_tissue * sample_newborn_signal(head_points, age_months))
    brain = atlas.intracranial.sample_at(points)
    return AgeTemplate(Volume(image, grid.affine), Volume(brain, grid.affine), points)
