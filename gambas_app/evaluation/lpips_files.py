"""Optional loading of LPIPS. Checking for its weights does not import torch."""

from gambas_app.assets.published import ALEXNET, LPIPS_LAYERS
from gambas_app.evaluation.image_metrics import PerceptualMetric

LPIPS_UNAVAILABLE_NOTE = (
    "LPIPS is n/a because its weights are not installed (gambas-tools fetch --only lpips)."
)


def is_lpips_installed() -> bool:
    """Return whether both LPIPS weight files exist."""
    return ALEXNET.path.exists() and LPIPS_LAYERS.path.exists()


def load_lpips() -> PerceptualMetric | None:
    """Return the LPIPS function for volumes, or None if its weights are not installed."""
    if not is_lpips_installed():
        return None
    from gambas_app.evaluation.lpips import Lpips

    return Lpips(ALEXNET.path, LPIPS_LAYERS.path).score_volumes
