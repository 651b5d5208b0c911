"""Loading and saving generators."""

import re
from collections.abc import Mapping
from pathlib import Path

import safetensors.torch
from torch import Tensor, nn

from gambas_app.files import write_atomically
from gambas_app.networks.generator import build_generator
from gambas_app.networks.model_info import AUTHORS_SUFFIXES, METADATA_KEY, ModelInfo
from gambas_app.networks.state_dict import SkipInitialization, assign_weights, read_state_dict

_AUTHORS_KEY_REPLACEMENTS = {
    r"^module\.": "",  # saved from DataParallel
    r"^(encoder_1|decoder_3)\.1\.": r"\1.conv.",
    r"^(encoder_[23]|decoder_[12])\.0\.": r"\1.conv.",
    r"mamba_layer\.conv1d": "context.merge",
    r"mamba_layer\.mamba1": "context.blocks.0",
    r"mamba_layer\.mamba2": "context.blocks.1",
    r"mamba_layer\.norm": "context.norm",
    r"cc\.skip\.0": "mixing.skip.conv",
    r"cc\.block\.0": "mixing.first.conv",
    r"cc\.block\.3": "mixing.second.conv",
    r"residual_cnn\.0\.conv_block\.1": "residual.first.conv",
    r"residual_cnn\.0\.conv_block\.5": "residual.second.conv",
}


def load_generator(path: Path, info: ModelInfo) -> nn.Module:
    """Load the generator that `info` describes from `path`, on the CPU in evaluation mode."""
    if path.suffix in AUTHORS_SUFFIXES:
        weights = {
            _convert_authors_key(name): tensor for name, tensor in read_state_dict(path).items()
        }
    else:
        weights = safetensors.torch.load_file(path)
    with SkipInitialization():
        generator = build_generator(info.architecture)
    assign_weights(generator, weights, path)
    return generator.eval()


def save_generator(weights: Mapping[str, Tensor], info: ModelInfo, path: Path) -> None:
    """Write `weights` atomically to the safetensors file `path`, with `info` as metadata."""
    tensors = {name: tensor.cpu().contiguous() for name, tensor in weights.items()}
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(
            safetensors.torch.save(tensors, {METADATA_KEY: info.model_dump_json()})
        )


def _convert_authors_key(name: str) -> str:
    for pattern, replacement in _AUTHORS_KEY_REPLACEMENTS.items():
        name = re.sub(pattern, replacement, name)
    return re.sub(r"^bottleneck_(\d)", lambda match: f"bottlenecks.{int(match[1]) - 1}", name)
