"""Jinja template rendering, with autoescaping of every value."""

import base64
import math
from functools import cache
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from gambas_app import __version__
from gambas_app.bids.results import ENHANCED, HIGH_FIELD, UNENHANCED
from gambas_app.files import write_text

CHART_DATA_FILENAME = "group_growth.js"  # `group` writes it, and the participant pages load it
METHOD_TITLES = {UNENHANCED: "Unenhanced", ENHANCED: "Enhanced", HIGH_FIELD: "High field"}
METRIC_TITLES = {
    "nrmse": "NRMSE ↓",
    "psnr": "PSNR (dB) ↑",
    "ssim": "SSIM ↑",
    "lpips": "LPIPS ↓",
    "dice": "Dice ↑",
    "surface_distance_mm": "Surface distance (mm) ↓",
    "hausdorff95_mm": "Hausdorff 95 % (mm) ↓",
}
_METRIC_DECIMALS = {
    "psnr": 2,
    "lpips": 4,
    "surface_distance_mm": 2,
    "hausdorff95_mm": 2,
    "volume_ml": 1,
}


def render_page(template_name: str, **context: Any) -> str:
    """Render templates/`template_name` with the variables in `context`."""
    return _get_environment().get_template(template_name).render(version=__version__, **context)


def write_page(path: Path, template_name: str, **context: Any) -> None:
    """Render templates/`template_name` with the variables in `context`, and write `path`."""
    write_text(path, render_page(template_name, **context))


def encode_data_uri(content: bytes, image_format: str = "jpeg") -> str:
    """Return `content` as a base64 data URI of MIME type image/`image_format`."""
    return f"data:image/{image_format};base64,{base64.b64encode(content).decode()}"


def format_number(value: float | None, decimals: int | str = 3) -> str:
    """Format `value` to `decimals` places, or as "n/a" if it is None or not finite.

    If `decimals` is a metric's name, that metric's precision is used.
    """
    if value is None or not math.isfinite(value):
        return "n/a"
    return (
        f"{value:.{_METRIC_DECIMALS.get(decimals, 3) if isinstance(decimals, str) else decimals}f}"
    )


def format_p_value(value: float) -> str:
    """Format the p-value `value` to three decimal places, or as "< 0.001"."""
    return "< 0.001" if value < 0.001 else format_number(value)


def get_method_title(method: str) -> str:
    """Return the display name of `method`. A `--compare` name is returned unchanged."""
    return METHOD_TITLES.get(method, method)


@cache
def _get_environment() -> Environment:
    environment = Environment(
        loader=PackageLoader(__package__),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "number": format_number,
        "p_value": format_p_value,
        "method": get_method_title,
        "metric": METRIC_TITLES.get,
    }
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    return environment
