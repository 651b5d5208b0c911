"""The output directory as a BIDS derivatives dataset: its description and its file names."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit
from urllib.request import url2pathname

from bids.layout.writing import build_path

from gambas_app import __version__
from gambas_app.anatomy.structures import STRUCTURES
from gambas_app.bids.tables import write_table
from gambas_app.errors import UsageError
from gambas_app.files import lock_file, read_json, remove_partial_files, update_text, write_json

APP_NAME = "gambas-bids"
GENERATED_BY = [{"Name": APP_NAME, "Version": __version__}]
_DESCRIPTION_FILENAME = "dataset_description.json"
_RAW_DATASET_URI = "bids:raw:"  # the BIDS URI of the root that DatasetLinks calls raw
_BIDSIGNORE = (
    *("*.html", "*_xfm.txt", "group_*", "qc_ratings*"),
    *("records", "models", "training", "templates", ".*"),
)
_IMAGE_PATTERN = "{stem}_space-{space}[_seg-{seg}]_desc-{desc}_{suffix}.nii.gz"


def check_output_directory(bids_directory: Path, output_directory: Path) -> None:
    """Raise `UsageError` if writing to `output_directory` could change or mix someone's data."""
    dataset, output = bids_directory.resolve(), output_directory.resolve()
    contains_input = dataset.is_relative_to(output) and dataset.parent.name != "sourcedata"
    is_in_raw_data = output.is_relative_to(dataset) and not output.is_relative_to(
        dataset / "derivatives"
    )
    if contains_input or is_in_raw_data:
        raise UsageError(
            f"{output}: would mix outputs with the input. "
            f"Use a directory such as {dataset / 'derivatives' / APP_NAME}."
        )
    has_description = (output / _DESCRIPTION_FILENAME).exists()
    if output.is_file() or (has_description and not _is_our_dataset(_read_description(output))):
        raise UsageError(f"{output}: holds another dataset. Give a new or empty output directory.")


def check_source_dataset(bids_directory: Path, output_directory: Path) -> list[dict[str, Any]]:
    """Return the `SourceDatasets` entry for `bids_directory`, if `output_directory` has no other."""
    # Paths cannot tell datasets apart, since a container mounts each as /bids.
    name = _read_description(bids_directory).get("Name")
    recorded = _read_description(output_directory).get("SourceDatasets", [{"Name": name}])
    match recorded:
        case [dict() as source] if source.get("Name") == name:
            return [{"URL": _RAW_DATASET_URI} | source]
        case _:
            raise UsageError(
                f"{output_directory}: holds results of another dataset ({recorded}). Give each its own "
                "output directory. If the dataset was only renamed, delete SourceDatasets from "
                f"{output_directory / _DESCRIPTION_FILENAME}."
            )


def describe_dataset(output_directory: Path, bids_directory: Path, links: dict[str, Path]) -> None:
    """Write the top-level files of `output_directory`. `links` are further datasets, by name."""
    labels_path, description_path = (
        output_directory / name for name in ("dseg.tsv", _DESCRIPTION_FILENAME)
    )
    with lock_file(output_directory / "records" / "description"):
        source = check_source_dataset(bids_directory, output_directory)
        existing = _read_description(output_directory)
        roots = {"raw": bids_directory} | links
        uris = {name: root.resolve().as_uri() for name, root in roots.items()}
        description = {
            "Name": "Enhanced ultra-low-field MRI",
            "BIDSVersion": "1.10.0",
            "DatasetType": "derivative",
            "GeneratedBy": GENERATED_BY,
            **existing,
            "DatasetLinks": existing.get("DatasetLinks", {}) | uris,
            "SourceDatasets": source,
        }
        for path in (labels_path, description_path):
            remove_partial_files(path)
        if not labels_path.exists():
            rows = [{"index": label, "name": name} for label, name in STRUCTURES.items()]
            write_table(labels_path, ["index", "name"], rows)
        if description != existing:
            write_json(description_path, description)
    update_bidsignore(output_directory)


def update_bidsignore(output_directory: Path) -> None:
    """Add the patterns that the .bidsignore of `output_directory` lacks."""
    path = output_directory / ".bidsignore"
    with lock_file(output_directory / "records" / "description"):
        lines = path.read_text("utf-8-sig", "replace").splitlines() if path.exists() else []
        lines += [pattern for pattern in _BIDSIGNORE if pattern not in lines]
        update_text(path, "\n".join(lines) + "\n")


def read_dataset_links(output_directory: Path) -> dict[str, Path]:
    """Return the directories of the `DatasetLinks` of `output_directory`, by name."""
    links = _read_description(output_directory).get("DatasetLinks", {})
    return {name: Path(url2pathname(urlsplit(uri).path)) for name, uri in links.items()}


def _read_description(directory: Path) -> dict[str, Any]:
    path = directory / _DESCRIPTION_FILENAME
    return read_json(path) if path.exists() else {}


def _is_our_dataset(description: dict[str, Any]) -> bool:
    generators = description.get("GeneratedBy")
    return isinstance(generators, list) and any(
        isinstance(generator, dict) and generator.get("Name") == APP_NAME
        for generator in generators
    )


@dataclass(frozen=True)
class DerivativePaths:
    """The paths in `output_directory` of one scan's derivatives, which keep its entities."""

    output_directory: Path
    source: str  # the scan's path, relative to its dataset

    @property
    def stem(self) -> str:
        """The source's entities, such as sub-01_acq-axi."""
        return Path(self.source).name.split(".")[0].removesuffix("_T2w")

    @property
    def record_directory(self) -> Path:
        """The directory of the scan's step records, figures and result.json."""
        subject, *directories, filename = Path(self.source).parts
        # A file in the wrong directory may have the name of one in the right directory.
        prefix = "_".join([subject, *directories[:-1]])
        if prefix in filename and directories[-1:] == ["anat"]:
            name = filename.removesuffix(".nii.gz")
        else:
            name = "+".join([*directories, filename])
        return self.output_directory / subject / "records" / name

    @property
    def transform(self) -> Path:
        """The rigid transform from the scan to the aligned space."""
        return self._anat_directory / f"{self.stem}_from-orig_to-aligned_mode-image_xfm.txt"

    @property
    def _anat_directory(self) -> Path:
        return self.output_directory / Path(self.source).parent

    def build_image_path(
        self, desc: str, suffix: str = "T2w", *, space: str = "aligned", seg: str | None = None
    ) -> Path:
        """Return the path of the image with the entities `desc`, `space` and `seg`, and `suffix`."""
        entities = {"stem": self.stem, "space": space, "seg": seg, "desc": desc, "suffix": suffix}
        return self._anat_directory / build_path(entities, _IMAGE_PATTERN)

    def to_relative(self, path: Path) -> str:
        """Return `path` relative to the output directory."""
        return path.relative_to(self.output_directory).as_posix()


def get_sidecar_path(image_path: Path) -> Path:
    """Return the JSON sidecar of the .nii.gz file `image_path`."""
    return image_path.with_name(image_path.name.removesuffix(".nii.gz") + ".json")
