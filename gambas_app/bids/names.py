"""Diagnosis of an image path that is not BIDS-compliant."""

import re
from pathlib import PurePosixPath

_ENTITY_ORDER = ("sub", "ses", "task", "acq", "ce", "rec", "run", "echo", "part", "chunk")


def explain_invalid_path(name: str) -> str:
    """Return why `name`, an image's path relative to the dataset, is not BIDS, and the remedy."""
    cause = _find_cause(PurePosixPath(name))
    if cause is None:
        return "Its path is not BIDS-compliant. Use the form sub-01/anat/sub-01_acq-axi_T2w.nii.gz."
    return f"Its path is not BIDS-compliant: {cause}."


def _find_cause(path: PurePosixPath) -> str | None:
    *entities, suffix = re.sub(r"(?i)\.nii(\.gz)?$", "", path.name).split("_")
    directories = [part for part in path.parent.parts if part.startswith(("sub-", "ses-"))]
    for entity in (*directories, *entities):
        key, _, label = entity.partition("-")
        if key in _ENTITY_ORDER and (match := re.search(r"[^a-zA-Z0-9+]", label)):
            character = {"-": "a dash", "_": "an underscore"}.get(match[0], f"'{match[0]}'")
            return f"the label in {entity} contains {character}. Use only letters and digits"
    if "T2w" in entities or (suffix != "T2w" and suffix.lower() in ("t2", "t2w")):
        return "the file name must end with _T2w, after entities such as acq-axi"
    keys = [entity.partition("-")[0] for entity in entities]
    if unknown_keys := [key for key in keys if key not in _ENTITY_ORDER]:
        return f"'{unknown_keys[0]}' is not an entity of anatomical scans. Move it into acq-"
    if [entity for entity in entities if entity.startswith(("sub-", "ses-"))] != directories:
        return f"the subject and session in its file name differ from {'/'.join(directories)}. Make them equal"
    if keys != (ordered_keys := sorted(keys, key=_ENTITY_ORDER.index)):
        return f"its entities are out of order. Use the order {', '.join(ordered_keys)}"
    if path.parent.parts != (*directories, "anat"):
        return f"it is not in {'/'.join(directories)}/anat. Move it there"
    return None
