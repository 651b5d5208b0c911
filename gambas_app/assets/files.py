"""Paths of the data files bundled in the package."""

from pathlib import Path

_ASSET_DIRECTORY = Path(__file__).parent

ATLAS = _ASSET_DIRECTORY / "atlas.npz"
NEWBORN = _ASSET_DIRECTORY / "newborn.npz"
UNET_WEIGHTS = _ASSET_DIRECTORY / "unet.safetensors"
STARTER_MODEL = _ASSET_DIRECTORY / "starter.safetensors"
REVERSE_READOUT = _ASSET_DIRECTORY / "reverse_readout.json"
MNIINFANT_TABLE = _ASSET_DIRECTORY / "mniinfant.tsv"

_SEGMENTER_RECIPE_NAME = "unet"


def list_shipped_recipes() -> dict[str, Path]:
    """Map the name of each enhancer recipe in models/ to its TOML file."""
    directory = _ASSET_DIRECTORY / "recipes"  # the wheel's copy of models/
    if not directory.is_dir():
        directory = _ASSET_DIRECTORY.parents[1] / "models"
    paths = sorted(directory.glob("*.toml"))
    return {path.stem: path for path in paths if path.stem != _SEGMENTER_RECIPE_NAME}
