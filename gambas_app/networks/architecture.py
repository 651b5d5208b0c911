"""The generator configuration stored in model files and recipes. Does not import torch."""

from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveInt, model_validator

SIZE_MULTIPLE = 4  # patch sides must be divisible by this: the generator downsamples twice
Readout = Literal["published", "full"]  # see `MambaLayer`


class Architecture(BaseModel):
    """Generator hyperparameters. The defaults are those of GAMBAS in the paper."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    family: Literal["gambas", "swinunetr", "umamba"] = "gambas"  # the others use only `width`
    width: PositiveInt = 64  # channels at full resolution; bottlenecks have 4 * width
    bottlenecks: PositiveInt = 9
    mamba: tuple[PositiveInt, ...] = (1, 5, 9)  # 1-based indices of the Mamba bottlenecks
    transformer: tuple[PositiveInt, ...] = ()  # 1-based indices of the ResViT bottlenecks
    transformer_width: PositiveInt = 768
    transformer_depth: PositiveInt = 12
    order: Literal["hilbert", "raster"] = "hilbert"
    directions: Literal[1, 2] = 2
    readout: Readout = "full"
    stem: Literal[3, 5, 7] = 7  # kernel size of the first and last convolution
    norm: Literal["instance", "none"] = "instance"
    # Negative slope of the ReLUs. With norm="none", a slope of 0 leaves dead units in training.
    leak: float = Field(default=0, ge=0, lt=1)
    padding: Literal["replicate", "zeros"] = "replicate"
    # Half-resolution residual blocks in both the encoder and the decoder.
    half_scale_blocks: NonNegativeInt = 0
    skips: bool = False  # add the encoder's features to the decoder's
    correction: bool = False  # predict a residual that is added to the input

    @model_validator(mode="after")
    def _validate_layers(self) -> Self:
        if any(index > self.bottlenecks for index in (*self.mamba, *self.transformer)):
            raise ValueError(
                f"mamba={self.mamba} and transformer={self.transformer} must not contain an index "
                f"above bottlenecks={self.bottlenecks}"
            )
        if overlap := sorted(set(self.mamba) & set(self.transformer)):
            raise ValueError(f"mamba and transformer must be disjoint, but both contain {overlap}")
        if self.family == "swinunetr" and self.width % 12:
            raise ValueError(f"swinunetr requires a width divisible by 12, but width={self.width}")
        return self


PUBLISHED = Architecture(readout="published")
