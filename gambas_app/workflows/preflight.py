"""Check a run's weights and device before any work. It runs in a worker, which has torch."""

from gambas_app.derivatives.settings import Methods
from gambas_app.evaluation.lpips_files import load_lpips


def check_models(methods: Methods, device_name: str, is_local: bool = True) -> tuple[str, ...]:
    """Load every weight of `methods` once, and return the devices that `device_name` stands for.

    Unless `is_local`, the nodes run as cluster jobs, to which this machine's GPUs are irrelevant.
    """
    import torch

    from gambas_app.networks.device import resolve_device
    from gambas_app.networks.weights import load_generator
    from gambas_app.segmentation.segment import load_segmenter

    device = resolve_device(device_name if is_local else "cpu")
    load_generator(methods.model.path, methods.model.info)
    for segmenter in (methods.segmenter, methods.synthseg):
        if segmenter and segmenter.choice.startswith("synthseg"):
            load_segmenter(segmenter, "plain", "cpu")
    load_lpips()
    if not is_local and device_name == "cuda":
        return (device_name,)
    if device.type == "cuda" and device.index is None:
        return tuple(f"cuda:{index}" for index in range(torch.cuda.device_count()))
    return (str(device),)
