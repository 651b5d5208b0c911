"""Enhance, segment and score ultra-low-field MRI. See docs/usage.md."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from gambas_app.errors import FlagWarning, GambasError

if TYPE_CHECKING:
    from gambas_app.api import enhance, register, score, segment

__version__ = "0.1.0"
__all__ = ["FlagWarning", "GambasError", "enhance", "register", "score", "segment"]


def __getattr__(name: str) -> Any:
    """The functions load on first use, so that `--help` stays quick."""
    if name in __all__:
        return getattr(import_module("gambas_app.api"), name)
    raise AttributeError(name)
