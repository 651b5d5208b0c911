"""LPIPS 0.1 with AlexNet (Zhang et al., CVPR 2018), averaged over slices in three planes."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from gambas_app.assets.published import ALEXNET, LPIPS_LAYERS
from gambas_app.imaging.volume import find_bounding_box
from gambas_app.networks.state_dict import assign_weights, read_state_dict

SLICE_STEP = 4
_MIN_SLICE_SIZE = 32  # in pixels, required by AlexNet's last layers
_SHIFT = torch.tensor([-0.030, -0.088, -0.188]).view(1, 3, 1, 1)
_SCALE = torch.tensor([0.458, 0.448, 0.450]).view(1, 3, 1, 1)


class Lpips(nn.Module):
    """LPIPS with AlexNet from `alexnet_path` and the linear layers from `layers_path`."""

    def __init__(self, alexnet_path: Path, layers_path: Path) -> None:
        super().__init__()
        self.features = nn.Sequential(
            *(nn.Conv2d(3, 64, 11, 4, 2), nn.ReLU(), nn.MaxPool2d(3, 2)),
            *(nn.Conv2d(64, 192, 5, padding=2), nn.ReLU(), nn.MaxPool2d(3, 2)),
            *(nn.Conv2d(192, 384, 3, padding=1), nn.ReLU()),
            *(nn.Conv2d(384, 256, 3, padding=1), nn.ReLU()),
            *(nn.Conv2d(256, 256, 3, padding=1), nn.ReLU()),
        )
        self.heads = nn.ModuleList(nn.Conv2d(n, 1, 1, bias=False) for n in (64, 192, 384, 256, 256))
        trunk = read_state_dict(alexnet_path, ALEXNET.checksums).items()
        assign_weights(
            self.features,
            {key[9:]: tensor for key, tensor in trunk if key.startswith("features.")},
            alexnet_path,
        )
        heads = read_state_dict(layers_path, LPIPS_LAYERS.checksums).items()
        assign_weights(
            self.heads,
            {key[3:].replace(".model.1", ""): tensor for key, tensor in heads},
            layers_path,
        )
        self.requires_grad_(False)

    def forward(self, predictions: Tensor, references: Tensor) -> Tensor:
        """Return the distances of `predictions` to `references`, both (n, h, w) in [0, 1]."""
        features = (
            2 * torch.cat([predictions, references])[:, None].clamp(0, 1) - 1 - _SHIFT
        ) / _SCALE
        distance, heads = torch.zeros(len(predictions)), iter(self.heads)
        for layer in self.features:
            features = layer(features)
            if isinstance(layer, nn.ReLU):
                prediction_features, reference_features = (
                    features / (features.square().sum(1, keepdim=True).sqrt() + 1e-10)
                ).chunk(2)
                distance += next(heads)((prediction_features - reference_features).square()).mean(
                    (1, 2, 3)
                )
        return distance

    def score_volumes(
        self, prediction: np.ndarray, reference: np.ndarray, mask: np.ndarray
    ) -> float | None:
        """Average the distance of `prediction` to `reference` over slices in three planes.

        Voxels outside `mask` are zeroed. Return None if its bounding box is too small for AlexNet.
        """
        box = find_bounding_box(mask)
        if min(mask[box].shape) < _MIN_SLICE_SIZE:
            return None
        pair = [
            torch.from_numpy(np.where(mask[box], volume[box], 0)).float()
            for volume in (prediction, reference)
        ]
        plane_distances = [
            self(*(volume.movedim(axis, 0)[SLICE_STEP // 2 :: SLICE_STEP] for volume in pair))
            for axis in range(3)
        ]
        return float(np.mean([distances.mean() for distances in plane_distances]))
