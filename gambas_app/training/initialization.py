"""The initial weights of the networks in a training run."""

import torch
from torch import nn

from gambas_app.assets.published import VIT
from gambas_app.enhancement.models import Model
from gambas_app.networks.generator import build_generator
from gambas_app.networks.resvit import TransformerLayer, load_imagenet_transformer
from gambas_app.networks.weights import load_generator
from gambas_app.training.recipe import Recipe

_CONVOLUTIONS = (nn.Conv3d, nn.ConvTranspose3d)


def initialize_weights(network: nn.Module, std: float) -> None:
    """Draw the convolution weights of `network` from N(0, `std`), or do nothing if `std` is 0.

    Mamba keeps its own initialisation, which sets the time scales of its state.
    """
    for module in network.modules():
        # Zero-initialised layers stay zero.
        if std and isinstance(module, _CONVOLUTIONS) and module.weight.any():
            nn.init.normal_(module.weight, 0, std)
            if module.bias is not None:
                nn.init.zeros_(module.bias)


def create_initial_generator(recipe: Recipe, model: Model | None) -> nn.Module:
    """Load the generator of `model`, or without one build that of `recipe` from its seed."""
    if model:
        return load_generator(model.path, model.info)
    architecture = recipe.generator
    torch.manual_seed(recipe.schedule.seed)
    generator = build_generator(architecture)
    initialize_weights(generator, recipe.optimiser.initial_sd)
    if architecture.transformer and recipe.optimiser.imagenet:
        pretrained = load_imagenet_transformer(
            VIT.require_path(), architecture.transformer_width, architecture.transformer_depth
        )
        for module in generator.modules():
            if isinstance(module, TransformerLayer):
                module.transformer.load_state_dict(pretrained.state_dict())
    return generator
