"""Write full_readout_expected.npz from the paper's equations and the authors' checkpoint keys.

This program shares no code with gambas_app. It asserts that it reproduces the authors' outputs in
expected.npz wherever the two read-outs agree. The bottlenecks run in float64, so that their
rounding is not counted against the code under test.
"""

from pathlib import Path

import numpy as np
import seeded
import torch
import torch.nn.functional as F

DIRECTORY = Path(__file__).parent
AUTHORS = np.load(DIRECTORY / "expected.npz")
WEIGHTS = {key: torch.from_numpy(array) for key, array in seeded.checkpoint().items()}
WEIGHTS |= {key: value.double() for key, value in WEIGHTS.items() if key.startswith("bottleneck")}
ORDER = torch.from_numpy(AUTHORS["scan_order"]).long()


def get_parameters(key):
    return WEIGHTS[f"{key}.weight"], WEIGHTS.get(f"{key}.bias")


def convolve(x, key, mode="constant", stride=1):
    weight, bias = get_parameters(key)
    return F.conv3d(F.pad(x, [weight.shape[2] // 2] * 6, mode), weight, bias, stride)


def run_mamba(tokens, key):
    x, z = F.linear(tokens, *get_parameters(f"{key}.in_proj")).chunk(2, 1)
    x = F.silu(F.conv1d(F.pad(x.T, (3, 0)), *get_parameters(f"{key}.conv1d"), groups=512)).T
    dt, b, c = F.linear(x, *get_parameters(f"{key}.x_proj")).chunk(3, 1)
    dt = F.softplus(F.linear(dt, *get_parameters(f"{key}.dt_proj")))
    a, state = -WEIGHTS[f"{key}.A_log"].exp(), torch.zeros(512, 16, dtype=torch.float64)
    x, y = x.contiguous(), x.new_empty(x.shape)
    for t in range(len(tokens)):
        state = (dt[t, :, None] * a).exp() * state + torch.outer(dt[t] * x[t], b[t])
        y[t] = state @ c[t]
    return F.linear((y + WEIGHTS[f"{key}.D"] * x) * F.silu(z), *get_parameters(f"{key}.out_proj"))


def run_mamba_layer(x, key):
    tokens = F.layer_norm(x.reshape(256, -1).T[ORDER], [256], *get_parameters(f"{key}.norm"))
    forward = run_mamba(tokens, f"{key}.mamba1")
    reverse = run_mamba(tokens.flip(0), f"{key}.mamba2")
    if key.startswith("bottleneck_1"):
        channels = np.arange(256)
        published = [forward[channels, channels], reverse[AUTHORS["reverse_readout"], channels]]
        context = convolve(torch.cat(published).view(1, 512, 1, 1, 1), f"{key}.conv1d")
        assert np.abs(context.numpy().ravel() - AUTHORS["bottleneck_1_context"]).max() < 1e-3
    voxels = x.new_empty(512, len(ORDER))
    voxels[:, ORDER] = torch.cat([forward, reverse.flip(0)], 1).T
    return convolve(voxels.view(1, 512, 32, 32, 32), f"{key}.conv1d")


def compute_outputs():
    normalize, outputs = F.instance_norm, {}
    x = torch.from_numpy(seeded.patch())[None, None]
    x = normalize(convolve(x, "encoder_1.1", "replicate").double()).relu_()
    for key in ("encoder_2.0", "encoder_3.0"):
        x = normalize(convolve(x.float(), key, stride=2).double()).relu_()
    assert np.abs(x[0, ::16, ::3, ::3, ::3].numpy() - AUTHORS["encoder_3"]).max() < 2e-3
    for index in range(1, 10):
        key = f"bottleneck_{index}"
        if has_mamba := index in (1, 5, 9):
            context = run_mamba_layer(x, f"{key}.mamba_layer")
            outputs[f"{key}_context"] = context[0, ::16, ::3, ::3, ::3]
            x = torch.cat([x, context], 1)
            hidden = normalize(convolve(x, f"{key}.cc.block.0")).relu_()
            skip = normalize(convolve(x, f"{key}.cc.skip.0"))
            x = (normalize(convolve(hidden, f"{key}.cc.block.3")) + skip).relu_()
        hidden = normalize(convolve(x, f"{key}.residual_cnn.0.conv_block.1", "replicate")).relu_()
        x = x + normalize(convolve(hidden, f"{key}.residual_cnn.0.conv_block.5", "replicate"))
        if has_mamba:
            outputs[key] = x[0, ::16, ::3, ::3, ::3]
    for key in ("decoder_1.0", "decoder_2.0"):
        x = normalize(F.conv_transpose3d(x.float(), *get_parameters(key), 2, 1, 1)).relu_()
    weight, bias = get_parameters("decoder_3.1")
    outputs["patch"] = F.conv3d(F.pad(x, [3] * 6, "replicate"), weight, bias, 3).tanh()[0, 0]
    return {name: tensor.float().numpy() for name, tensor in outputs.items()}


if __name__ == "__main__":
    np.savez_compressed(DIRECTORY / "full_readout_expected.npz", **compute_outputs())
