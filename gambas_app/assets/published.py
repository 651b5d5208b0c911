"""The manifest of published files: source URLs, checksums and installation paths."""

import csv
import hashlib
import os
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import platformdirs

from gambas_app.assets.files import MNIINFANT_TABLE
from gambas_app.errors import DataError

_GAMBAS_REPOSITORY = "levente-1/GAMBAS"
_FREESURFER_ANNEX_URL = (
    "https://surfer.nmr.mgh.harvard.edu/pub/dist/freesurfer/repo/annex.git/annex/objects"
)
_TEMPLATEFLOW_URL = "https://templateflow.s3.amazonaws.com"
# The components that a run with default options does not need, with what does need them.
OPTIONAL_COMPONENTS = {
    "synthseg-robust": "--segmenter synthseg-robust",
    "lpips": "the LPIPS metric",
    "resvit": "training ResViT",
}


@dataclass(frozen=True)
class PublishedFile:
    """A downloadable file, installed as `name` in the home directory."""

    component: str  # the `fetch --only` value that selects this file
    name: str
    urls: tuple[str, ...]  # on one host, in order of preference
    # Each is "sha256:…", "md5:…" or "git:…" (a blob id). Empty if none is published.
    checksums: tuple[str, ...]
    fallback: "PublishedFile | None" = None  # downloaded instead if this file cannot be

    @property
    def variants(self) -> tuple["PublishedFile", ...]:
        """This file, then its fallback if it has one."""
        return (self, self.fallback) if self.fallback else (self,)

    @property
    def path(self) -> Path:
        """The installation path, whether or not the file exists."""
        return get_home_directory() / self.name

    def require_path(self) -> Path:
        """Return the installation path, or raise `DataError` if the file does not exist."""
        if not self.path.exists():
            raise DataError(
                f"{self.path}: has not been fetched. Run `gambas-tools fetch --only {self.component}`, "
                "or set GAMBAS_HOME to the directory that contains it."
            )
        return self.path

    def matches_checksum(self, path: Path) -> bool:
        """Return whether the file at `path` has one of `checksums`, or there are none."""
        return not self.checksums or any(_has_checksum(path, each) for each in self.checksums)


def _has_checksum(path: Path, checksum: str) -> bool:
    algorithm, expected = checksum.split(":")
    digest = hashlib.new("sha1" if algorithm == "git" else algorithm, usedforsecurity=False)
    if algorithm == "git":
        digest.update(b"blob %d\0" % path.stat().st_size)
    with path.open("rb") as file:
        return hashlib.file_digest(file, lambda: digest).hexdigest() == expected


def get_home_directory() -> Path:
    """Return the directory of fetched files: $GAMBAS_HOME, or else the user's cache."""
    configured_directory = os.environ.get("GAMBAS_HOME")
    return (
        Path(configured_directory).expanduser().absolute()
        if configured_directory
        else platformdirs.user_cache_path("gambas-bids")
    )


def _list_github_urls(repository: str, path: str, *revisions: str) -> tuple[str, ...]:
    return tuple(
        f"https://raw.githubusercontent.com/{repository}/{revision}/{path}"
        for revision in revisions
    )


def _describe_annex_file(
    component: str, name: str, size_bytes: int, sha256: str, fallback: PublishedFile | None = None
) -> PublishedFile:
    """Describe a file in FreeSurfer's git-annex store, whose URL derives from size and hash."""
    key = f"SHA256E-s{size_bytes}--{sha256}.0.h5"
    key_hash = hashlib.md5(key.encode(), usedforsecurity=False).hexdigest()
    url = f"{_FREESURFER_ANNEX_URL}/{key_hash[:3]}/{key_hash[3:6]}/{key}/{key}"
    return PublishedFile(component, name, (url,), (f"sha256:{sha256}",), fallback)


GAMBAS_WEIGHTS = PublishedFile(
    "gambas",
    "latest_net_G.pth",
    (f"https://github.com/{_GAMBAS_REPOSITORY}/releases/download/v1.0/latest_net_G.pth",),
    (),
)
AUTHORS_TEMPLATE = PublishedFile(
    "gambas",
    "Template.nii.gz",
    _list_github_urls(
        _GAMBAS_REPOSITORY, "Template.nii.gz", "5e62e249fd6ae80e9ba6c618c853b18713b46e32", "HEAD"
    ),
    ("git:2d0a46450afc51b294076de35e29ec8f6b752de5",),
)
SYNTHSEG_V1 = PublishedFile(
    "synthseg",
    "synthseg_1.0.h5",
    _list_github_urls(
        "BBillot/SynthSeg",
        "models/synthseg_1.0.h5",
        "2a2aa3bbfccb83f8253a51ca8b329b9938a2646d",
        "HEAD",
    ),
    ("sha256:7d2e32d298fe38dc51ea38e6a8e8fc5c665d56b63cddb409e8b199535f8b5298",),
)
SYNTHSEG = _describe_annex_file(
    "synthseg",
    "synthseg_2.0.h5",
    53079152,
    "f190bfd742f450ef3ca2c9df9ed4d2e0232b3a74471da5e51b7770bacdf80c3e",
    fallback=SYNTHSEG_V1,
)
SYNTHSEG_ROBUST = _describe_annex_file(
    "synthseg-robust",
    "synthseg_robust_2.0.h5",
    214606800,
    "7bc30bf5c3d204f20c4a6cb5a283aedbcab6af1de927cda783f59b67d19cb01c",
)
ALEXNET = PublishedFile(
    "lpips",
    "alexnet-owt-7be5be79.pth",
    ("https://download.pytorch.org/models/alexnet-owt-7be5be79.pth",),
    ("sha256:7be5be791159472b1fbf3c69796f7cb30dca7ad8466c2df70058c37116cdee02",),
)
LPIPS_LAYERS = PublishedFile(
    "lpips",
    "alex.pth",
    _list_github_urls("richzhang/PerceptualSimilarity", "lpips/weights/v0.1/alex.pth", "master"),
    ("sha256:df73285e35b22355a2df87cdb6b70b343713b667eddbda73e1977e0c860835c0",),
)
VIT = PublishedFile(
    "resvit",
    "vit_base_r50_s16_224.safetensors",
    ("https://huggingface.co/timm/vit_base_r50_s16_224.orig_in21k/resolve/main/model.safetensors",),
    (),
)


@cache
def list_mniinfant_files() -> dict[tuple[int, int, int], PublishedFile]:
    """Return the MNIInfant templates keyed by (cohort, minimum age, maximum age) in months.

    TemplateFlow replaces files under the same path. `md5` is that of `version_id`, and `old_md5`
    that of an earlier version with the same voxels.
    """
    with MNIINFANT_TABLE.open(encoding="utf-8") as table:
        return {
            (int(row["cohort"]), int(row["age_min_mo"]), int(row["age_max_mo"])): PublishedFile(
                "templates",
                Path(row["path"]).name,
                (
                    f"{_TEMPLATEFLOW_URL}/{row['path']}?versionId={row['version_id']}",
                    f"{_TEMPLATEFLOW_URL}/{row['path']}",
                ),
                (f"md5:{row['md5']}", f"md5:{row['old_md5']}"),
            )
            for row in csv.DictReader(table, delimiter="\t")
        }


def list_published_files() -> list[PublishedFile]:
    """Return every file that `gambas-tools fetch` downloads, without their fallbacks."""
    models = [
        GAMBAS_WEIGHTS,
        AUTHORS_TEMPLATE,
        SYNTHSEG,
        SYNTHSEG_ROBUST,
        ALEXNET,
        LPIPS_LAYERS,
        VIT,
    ]
    return [*models, *list_mniinfant_files().values()]
