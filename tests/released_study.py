"""The small study, with its derivatives, that release 0.1.0 wrote."""

import tarfile
from pathlib import Path

from studies import Study

ARCHIVE = Path(__file__).parent / "released/0.1.0/study.tar.xz"
_ORIGINAL_URI = "file:///study"


def extract_released_study(root):
    """Extract the study into `root`, and point its dataset links there."""
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(root, filter="data")
    description = root / "out/dataset_description.json"
    description.write_text(description.read_text().replace(_ORIGINAL_URI, root.as_uri()))
    return Study(root)
