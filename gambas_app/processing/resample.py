"""Resample results from the aligned space so that they overlay the acquired scan."""

import numpy as np

from gambas_app.imaging.volume import Grid, Volume


def resample_to_scan(
    volume: Volume, to_scan: np.ndarray, scan_grid: Grid, *, is_label_map: bool = False
) -> Volume:
    """Transform `volume` by `to_scan`, and resample it to 1 mm along the axes of `scan_grid`."""
    volume, grid = volume.apply_transform(to_scan), scan_grid.with_spacing(1.0)
    if is_label_map:
        return volume.with_data(volume.data.astype(np.int16)).resample_to(grid, "nearest")
    resampled = volume.resample_to(grid, "cubic")
    return resampled.with_data(np.maximum(resampled.data, 0))
