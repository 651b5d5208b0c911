"""Patch-wise generator inference on 1 mm volumes."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Literal, Self

import numpy as np
import torch
from torch import Tensor, nn

from gambas_app.enhancement.data_consistency import apply_data_consistency
from gambas_app.enhancement.models import Model
from gambas_app.enhancement.tiling import Tile, Tiling, get_patch_limits, pad_volume, plan_tiles
from gambas_app.errors import DataError
from gambas_app.imaging.intensity import IntensityNormalizer, compute_deep_signal
from gambas_app.imaging.volume import Volume
from gambas_app.networks.device import (
    disable_tf32,
    has_tensor_cores,
    resolve_device,
    run_with_cpu_fallback,
)
from gambas_app.networks.fast.buffers import retain_freed_memory
from gambas_app.networks.fast.engine import accelerate_generator
from gambas_app.networks.model_info import ModelInfo
from gambas_app.networks.weights import load_generator

Engine = Literal["fast", "plain"]
ProgressCallback = Callable[[int, int], None]  # (completed patch count, total patch count)

_AUTHORS_NORMALIZER = IntensityNormalizer(0, 255)
_AUTHORS_OFFSET = 0.01
# Of the robust maximum. The starter takes darker tissue for the noise floor, and darkens it further.
_MIN_DEEP_SIGNAL = 0.2
_FLOAT16_TEST_SIZE = 64
_MIN_FLOAT16_PSNR_DB = 50


@dataclass
class Enhancer:
    """Runs `network`, described by `info`, on `device`.

    After an out-of-memory fallback, `device` is the CPU.
    """

    network: nn.Module
    info: ModelInfo
    device: torch.device
    engine: Engine = "fast"
    tries_float16: bool = False  # on a GPU, use float16 if it is close enough to float32

    @classmethod
    def load(cls, model: Model, engine: Engine = "fast", device: str = "auto") -> Self:
        """Load `model` onto `device`, with optimised layers if `engine` is "fast"."""
        network, resolved_device = load_generator(model.path, model.info), resolve_device(device)
        if engine == "plain":
            return cls(network, model.info, resolved_device, engine)
        tries_float16 = model.info.architecture.family == "gambas" and has_tensor_cores(
            resolved_device
        )
        return cls(
            accelerate_generator(network, resolved_device),
            model.info,
            resolved_device,
            engine,
            tries_float16,
        )

    def enhance_volume(
        self, volume: Volume, tiling: Tiling = "auto", progress: ProgressCallback | None = None
    ) -> Volume:
        """Return the network output for `volume`, before `postprocess_volume`.

        The output has the axis order of `volume`. `tiling` selects the patch layout, and `progress`
        is called after each patch.
        """
        assert self.info.axis_order is not None
        reoriented = volume.reorient(self.info.axis_order)
        enhanced = reoriented.with_data(self.enhance_array(reoriented.data, tiling, progress))
        return volume.with_data(enhanced.reorient(volume.grid.axis_order).data)

    def postprocess_volume(self, enhanced: Volume, source: Volume) -> Volume:
        """Apply data consistency to `enhanced` if the model enables it.

        `source` is the input scan on its native grid, or the fusion of several scans.
        """
        return apply_data_consistency(enhanced, source) if self.info.restoring else enhanced

    def enhance_array(
        self, data: np.ndarray, tiling: Tiling = "auto", progress: ProgressCallback | None = None
    ) -> np.ndarray:
        """Normalise and enhance `data`, an (i, j, k) array in the network's axis order.

        A min-max model returns values in [0, 255], like the authors' code; other models return the
        units of `data`. `tiling` and `progress` are as in `enhance_volume`.
        """
        normalizer = IntensityNormalizer.fit(data, self.info.scaling)
        if not normalizer.high > normalizer.low:
            raise DataError(
                f"The image is empty on the model's grid: its intensity range is {normalizer.low:g} to "
                f"{normalizer.high:g}. Check that it shows a head."
            )
        scaled = self.enhance_scaled(normalizer.normalize(data), tiling, progress)
        if self.info.scaling == "minmax":
            offset = np.float32(_AUTHORS_OFFSET if tiling == "reference" else 0)
            return _AUTHORS_NORMALIZER.denormalize(scaled) + offset
        return np.maximum(normalizer.denormalize(scaled), 0)

    def enhance_scaled(
        self, scaled: np.ndarray, tiling: Tiling = "auto", progress: ProgressCallback | None = None
    ) -> np.ndarray:
        """Enhance `scaled`, an (i, j, k) array normalised to [-1, 1], into the same range.

        `tiling` and `progress` are as in `enhance_volume`.
        """
        padded = pad_volume(scaled, tiling)
        tiles = plan_tiles(padded, tiling, get_patch_limits(self.info.architecture))
        run_inference = partial(self._blend_tiles, tiles, progress)
        # Blur preserves a constant, so a model that keeps the contrast can be given an offset.
        offset_normalizer = _fit_offset_normalizer(scaled) if self.info.restoring else None
        if offset_normalizer:
            padded = offset_normalizer.normalize(padded)
        with torch.no_grad(), disable_tf32(), retain_freed_memory(self.engine == "fast"):
            blended, self.device = run_with_cpu_fallback(
                self.network, torch.from_numpy(padded), self.device, run_inference
            )
        result = blended.numpy()[tuple(slice(n) for n in scaled.shape)]
        return offset_normalizer.denormalize(result).clip(min=-1) if offset_normalizer else result

    def _blend_tiles(
        self, tiles: list[Tile], progress: ProgressCallback | None, image: Tensor
    ) -> Tensor:
        """Run the network on the `tiles` of `image`, and return their weighted mean.

        Blending runs on the device of `image`: on the host it would take as long as GPU inference.
        """
        weighted_sum, weight_sum = torch.zeros_like(image), torch.zeros_like(image)
        use_float16 = self.tries_float16 and self._is_float16_accurate(image)
        for completed_count, tile in enumerate(tiles, 1):
            axis_weights = (
                torch.as_tensor(vector, device=image.device) for vector in tile.blend_weights
            )
            weights = torch.einsum("i,j,k->ijk", *axis_weights)
            for axes in self.info.get_flip_axes():
                weighted_sum[tile.slices].addcmul_(
                    weights, self._run_patch(image[tile.slices], use_float16, axes)
                )
                weight_sum[tile.slices] += weights
            if not weighted_sum[tile.slices].isfinite().all():
                raise DataError(
                    f"Model {self.info.name} returned NaN or infinite values on {image.device}. "
                    "Check the model file, or try --device cpu."
                )
            if progress:
                progress(completed_count, len(tiles))
        return weighted_sum.div_(weight_sum).masked_fill_(weight_sum == 0, -1)

    def _is_float16_accurate(self, image: Tensor) -> bool:
        """Return whether float16 matches float32 on a central crop of `image`.

        The rounding error depends on both the weights and the image, so it is measured each time.
        """
        center_crop = tuple(
            slice((n - _FLOAT16_TEST_SIZE) // 2, (n + _FLOAT16_TEST_SIZE) // 2) for n in image.shape
        )
        float32_output, float16_output = (
            self._run_patch(image[center_crop], use_float16) for use_float16 in (False, True)
        )
        rms_error = (float16_output - float32_output).square().mean().sqrt()
        return bool(
            rms_error
            < (float32_output.max() - float32_output.min()) * 10 ** (-_MIN_FLOAT16_PSNR_DB / 20)
        )

    def _run_patch(
        self, patch: Tensor, use_float16: bool, flip_axes: tuple[int, ...] = ()
    ) -> Tensor:
        if flip_axes:
            return self._run_patch(patch.flip(flip_axes), use_float16).flip(flip_axes)
        with torch.autocast("cuda", torch.float16) if use_float16 else nullcontext():
            return self.network(patch.contiguous()[None, None])[0, 0].float()


def _fit_offset_normalizer(scaled: np.ndarray) -> IntensityNormalizer | None:
    """Return the map that raises the deep tissue of `scaled` to `_MIN_DEEP_SIGNAL`, if it is below."""
    deficit = _MIN_DEEP_SIGNAL - compute_deep_signal(scaled + 1) / 2
    return (
        IntensityNormalizer(-1 - 2 * deficit / (1 - _MIN_DEEP_SIGNAL), 1) if deficit > 0 else None
    )
