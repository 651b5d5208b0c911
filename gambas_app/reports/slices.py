"""Mosaics of a sagittal, a coronal and an axial slice, in neurological orientation."""

import io
from collections.abc import Mapping, Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFont
from scipy import ndimage
from skimage import feature, segmentation

from gambas_app.anatomy.structures import TISSUE_GROUPS
from gambas_app.bids.results import ENHANCED, HIGH_FIELD, UNENHANCED
from gambas_app.evaluation.image_metrics import match_intensity
from gambas_app.imaging.volume import Grid, Interpolation, Volume

ERROR_RANGE = 0.3  # colour-scale limit, as a fraction of the reference's robust maximum
MISMATCH_RANGE = 0.2
# Tissues that touch differ in lightness as well as in hue, for readers with colour blindness.
TISSUE_COLORS = {
    "cortex": (230, 159, 0),
    "white matter": (255, 255, 255),
    "subcortical grey": (120, 94, 240),
    "ventricles": (225, 20, 90),
    "other CSF": (86, 180, 233),
    "cerebellum": (0, 158, 115),
    "brainstem": (240, 228, 66),
}
_MOSAIC_HEIGHT_PIXELS = 420
_ORIENTATION_LABELS = ("PA", "LR", "LR")


class SliceLayout:
    """The three slice grids of all of a scan's figures, fitted to `brain_mask` on `grid`."""

    def __init__(self, grid: Grid, brain_mask: np.ndarray) -> None:
        points = grid.to_world(np.argwhere(brain_mask[::3, ::3, ::3]) * 3)
        lower, upper = points.min(0) - 14, points.max(0) + 14
        extent_mm = (upper - lower).max()
        self.pixel_mm = extent_mm / _MOSAIC_HEIGHT_PIXELS
        # The offset moves the slices off the midline and through the ventricles.
        slice_position = points.mean(0) + (upper - lower) * [0.09, 0.02, 0.06]
        self.grids = []
        for axis in range(3):
            shape = np.full(3, _MOSAIC_HEIGHT_PIXELS)
            shape[axis] = 1
            if axis:
                shape[0] = round((upper - lower)[0] / self.pixel_mm)
            center = np.where(np.arange(3) == axis, slice_position, (lower + upper) / 2)
            self.grids.append(Grid.from_center(center, tuple(shape.tolist()), self.pixel_mm))

    def sample_mosaic(self, volume: Volume, interpolation: Interpolation = "linear") -> np.ndarray:
        """Resample `volume` with `interpolation` to a (height, width) mosaic of the slices."""
        planes = (
            volume.resample_to(grid, interpolation).data.squeeze(axis)
            for axis, grid in enumerate(self.grids)
        )
        return np.concatenate([plane.T[::-1] for plane in planes], axis=1)

    def encode_jpeg(self, rgb: np.ndarray, text_color: str = "white") -> bytes:
        """Encode `rgb`, (height, width, 3) in [0, 1], as JPEG with side labels in `text_color`."""
        image = Image.fromarray(np.rint(255 * rgb.clip(0, 1)).astype(np.uint8))
        draw, font, left = ImageDraw.Draw(image), ImageFont.load_default(15), 0
        for axis, (grid, letters) in enumerate(zip(self.grids, _ORIENTATION_LABELS, strict=True)):
            width = grid.shape[0 if axis else 1]
            for x, letter, anchor in (
                (left + 8, letters[0], "ld"),
                (left + width - 8, letters[1], "rd"),
            ):
                draw.text((x, _MOSAIC_HEIGHT_PIXELS - 6), letter, text_color, font, anchor)
            left += width
        buffer = io.BytesIO()
        image.save(buffer, "JPEG", quality=88, subsampling=0)
        return buffer.getvalue()


def render_scan_figures(
    images: Mapping[str, Volume],
    labels: Mapping[str, Volume],
    brain: np.ndarray,
    template: Volume,
    mismatch: Volume,
    shows_errors: bool,
) -> dict[str, bytes]:
    """Return a scan's report figures as JPEG data by file name.

    `images` and `labels` are keyed by method and share the grid of the mask `brain`. The edges of
    `template` show the registration, and `mismatch` is the consistency check's residual map.
    `shows_errors` adds the differences from the high-field image.
    """
    layout = SliceLayout(images[UNENHANCED].grid, brain)
    mosaic_mask = layout.sample_mosaic(images[UNENHANCED].with_data(brain), "nearest")
    mosaics = {method: layout.sample_mosaic(image) for method, image in images.items()}
    grayscale = {method: to_grayscale(mosaic, mosaic_mask) for method, mosaic in mosaics.items()}
    figures = {f"image-{method}.jpg": layout.encode_jpeg(rgb) for method, rgb in grayscale.items()}
    for method, volume in labels.items():
        figures[f"labels-{method}.jpg"] = layout.encode_jpeg(
            _overlay_labels(grayscale[method], layout.sample_mosaic(volume, "nearest"))
        )

    template_mosaic = layout.sample_mosaic(template)
    edges = feature.canny(
        template_mosaic / (template_mosaic.max() or 1),
        sigma=2.2 / layout.pixel_mm,
        low_threshold=0.05,
        high_threshold=0.1,
    )
    figures["registration.jpg"] = layout.encode_jpeg(
        np.where(edges[..., None], (1, 0.35, 0.25), grayscale[UNENHANCED])
    )
    figures["mismatch.jpg"] = layout.encode_jpeg(
        _apply_diverging_colormap(layout.sample_mosaic(mismatch) / MISMATCH_RANGE, mosaic_mask),
        "black",
    )
    for method in (UNENHANCED, ENHANCED) if shows_errors else ():
        image, reference = match_intensity(images[method].data, images[HIGH_FIELD].data, brain)
        error = layout.sample_mosaic(images[method].with_data(image - reference)) / ERROR_RANGE
        figures[f"error-{method}.jpg"] = layout.encode_jpeg(
            _apply_diverging_colormap(error, mosaic_mask), "black"
        )
    return figures


def render_comparison_figures(images: Sequence[Volume], brain_mask: np.ndarray) -> list[bytes]:
    """Return one JPEG mosaic for each of `images`, which share the grid of `brain_mask`."""
    layout = SliceLayout(images[0].grid, brain_mask)
    mosaic_mask = layout.sample_mosaic(images[0].with_data(brain_mask), "nearest")
    return [
        layout.encode_jpeg(to_grayscale(layout.sample_mosaic(image), mosaic_mask))
        for image in images
    ]


def to_grayscale(mosaic: np.ndarray, mosaic_mask: np.ndarray) -> np.ndarray:
    """Convert `mosaic` to grey RGB, with the display range of its pixels in `mosaic_mask`."""
    return np.repeat((mosaic / compute_display_max(mosaic[mosaic_mask]))[..., None], 3, -1)


def compute_display_max(brain_values: np.ndarray) -> float:
    """Return the intensity to show as white, such that the brain is equally bright in every figure."""
    median, robust_max = np.percentile(brain_values, [50, 99])
    return float(max(2.4 * median, 0.8 * robust_max)) or 1.0


def _overlay_labels(rgb: np.ndarray, labels: np.ndarray) -> np.ndarray:
    rgb = rgb.clip(0, 1)
    for name, color in TISSUE_COLORS.items():
        region = (
            ndimage.uniform_filter(np.isin(labels, TISSUE_GROUPS[name]).astype(np.float32), 3) > 0.5
        )
        unit_color = np.array(color) / 255
        rgb[region] += 0.15 * (unit_color - rgb[region])
        rgb[segmentation.find_boundaries(region, mode="inner")] = unit_color
    return rgb


def _apply_diverging_colormap(values: np.ndarray, mosaic_mask: np.ndarray) -> np.ndarray:
    from matplotlib import colormaps  # slow, and the scheduling process draws nothing

    return np.where(
        mosaic_mask[..., None], colormaps["RdBu_r"](0.5 + values.clip(-1, 1) / 2)[..., :3], 0.82
    )
