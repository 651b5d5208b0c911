"""Which of a session's low-field scans get a result, and which planes are fused with each."""

import re

import numpy as np

from gambas_app.bids.index import Scan
from gambas_app.bids.sidecars import get_series_name, is_fast_name
from gambas_app.imaging.scan import Flags

_PLANE_PREFERENCE = ("axial", "isotropic", "coronal", "sagittal")
_PLANE_PATTERN = re.compile(r"axial|axi?|transvers(?:e|al)|tra|coronal|cor|sagittal|sag")
_LABEL_ENTITIES = ("task", "acquisition", "ceagent", "reconstruction", "echo", "chunk")
_MAX_VOXEL_SIZE_RATIO = 1.25  # the planes of one protocol differ a little, as in 1.5 and 1.6 mm


def group_planes(scans: list[Scan], all_planes: bool) -> list[tuple[list[Scan], Flags]]:
    """Return the sources and flags of each result of one session's `scans`.

    `all_planes` adds the matching scans in other planes. Every unused scan gets a `skip_reason`.
    """
    usable = [scan for scan in scans if not (scan.skip_reason or scan.error)]
    by_plane = {plane: [s for s in usable if s.plane == plane] for plane in _PLANE_PREFERENCE}
    primary_plane = next((plane for plane in _PLANE_PREFERENCE if by_plane[plane]), "axial")
    can_fuse = all_planes and primary_plane != "isotropic"
    fused_planes = [p for p in ("coronal", "sagittal") if can_fuse and p != primary_plane]
    groups = []
    for scan in by_plane[primary_plane]:
        sources, tied_scans, flags = [scan], [], {}
        for plane in fused_planes:
            # Only a mutual best match is fused, so that repeated scans stay independent.
            matches = _find_best_matches(scan, by_plane[plane])
            rivals = [_find_best_matches(match, by_plane[primary_plane]) for match in matches]
            if rivals == [[scan]]:
                sources += matches
            else:
                tied_scans += [m for m, each in zip(matches, rivals, strict=True) if scan in each]
        if tied_scans:
            flags["plane-tie"] = (
                f"{' and '.join(each.path.name for each in tied_scans)}: not fused, because entities "
                "and protocol allow more than one match. Give the planes of one set the same run-."
            )
        if primary_plane != "axial" and len(sources) == 1:
            flags["not-axial"] = (
                f"The session has no usable axial T2w, so its {primary_plane} one was used."
            )
        groups.append((sources, flags))
    used = {source.name for sources, _ in groups for source in sources}
    for scan in usable:
        if scan.name not in used:
            scan.skip_reason = (
                f"It is {scan.plane}, and is no {primary_plane} scan's single best match in entities and protocol."
                if scan.plane in fused_planes
                else f"It is {scan.plane}; the session's {primary_plane} scan is used."
            )
    return groups


def is_fast_scan(scan: Scan) -> bool:
    """Return whether the entities or the series name of `scan` say that its protocol is Fast."""
    return any(map(is_fast_name, [*_get_labels(scan), get_series_name(scan.metadata)]))


def _find_best_matches(scan: Scan, candidates: list[Scan]) -> list[Scan]:
    """Return the `candidates` with the protocol of `scan` that differ least from it."""
    compatible = [each for each in candidates if _has_same_protocol(scan, each)]
    costs = [_compute_match_cost(scan, each) for each in compatible]
    return [each for each, cost in zip(compatible, costs, strict=True) if cost == min(costs)]


def _has_same_protocol(first: Scan, second: Scan) -> bool:
    assert first.grid is not None and second.grid is not None
    ratios = np.sort(first.grid.spacing) / np.sort(second.grid.spacing)
    is_same_size = max(ratios.max(), 1 / ratios.min()) <= _MAX_VOXEL_SIZE_RATIO
    return is_same_size and is_fast_scan(first) == is_fast_scan(second)


def _compute_match_cost(first: Scan, second: Scan) -> tuple[int, ...]:
    """Count the differences, most significant first: in labels, in series name, and in run."""
    series_names = {_get_series_name(first), _get_series_name(second)} - {""}
    first_run, second_run = first.entities.get("run"), second.entities.get("run")
    return (
        sum(a != b for a, b in zip(_get_labels(first), _get_labels(second), strict=True)),
        len(series_names) > 1,
        int(first_run or 1) != int(second_run or 1),
        first_run != second_run,
    )


def _get_labels(scan: Scan) -> list[str]:
    return [_remove_plane_words(str(scan.entities.get(name, ""))) for name in _LABEL_ENTITIES]


def _get_series_name(scan: Scan) -> str:
    return _remove_plane_words(get_series_name(scan.metadata))


def _remove_plane_words(text: str) -> str:
    return re.sub(r"[\W_]", "", _PLANE_PATTERN.sub("", text.lower()))
