"""Write keras_unet.h5 and keras_unet.npz with TensorFlow's Keras: a narrow SynthSeg U-Net, its
input and its output. Needs `pip install tensorflow-cpu tf-keras "h5py<3.15"`."""

from pathlib import Path

import numpy as np
import tf_keras as keras
from tf_keras import layers

WIDTH, LABELS = 2, 33


def convolve(features, level, name):
    for n in (0, 1):
        features = layers.Conv3D(WIDTH * 2**level, 3, padding="same", activation="elu", name=f"{name}_{n}")(features)
    return features


image = features = keras.Input((None, None, None, 1))
skips = []
for level in range(5):
    skips.append(convolve(features, level, f"unet_conv_downarm_{level}"))
    features = layers.BatchNormalization(name=f"unet_bn_down_{level}")(skips[-1])
    if level < 4:
        features = layers.MaxPooling3D(2)(features)
for step in range(4):
    features = layers.concatenate([skips[3 - step], layers.UpSampling3D(2)(features)])
    features = convolve(features, 3 - step, f"unet_conv_uparm_{5 + step}")
    features = layers.BatchNormalization(name=f"unet_bn_up_{step}")(features)
model = keras.Model(image, layers.Softmax()(layers.Conv3D(LABELS, 1, name="unet_likelihood")(features)))

random = np.random.RandomState(0)
for weight in model.weights:
    values = random.standard_normal(weight.shape)
    if "kernel" in weight.name:
        weight.assign(1.3 * values / np.sqrt(np.prod(weight.shape[:-1])))
    elif "variance" in weight.name:
        weight.assign(np.exp(values / 2))
    else:
        weight.assign(values if "gamma" in weight.name else 0.2 * values)  # some scales are negative

here = Path(__file__).parent
model.save_weights(here / "keras_unet.h5")
given = random.rand(32, 48, 16).astype("float16")
output = model(given.astype("float32")[None, ..., None]).numpy()[0]
np.savez_compressed(here / "keras_unet.npz", input=given, output=output[::3, ::3, ::3])
