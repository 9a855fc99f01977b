"""Train a small CNN on a folder that has one folder of images for each class."""

import argparse
import json
import os
import sys
from pathlib import Path

os.environ["KERAS_BACKEND"] = "jax"

import keras
import numpy as np
from PIL import Image

parser = argparse.ArgumentParser()
parser.add_argument("folder", type=Path)
parser.add_argument("--epochs", type=int, default=20)
parser.add_argument("--size", type=int, default=32)
args = parser.parse_args()


def pixels(path):
    """From 0 to 1, whatever its depth: a microscope's images have 12 or 16 bits."""
    image = Image.open(path)
    image = image.convert("F") if image.mode[0] in "IF" else image.convert("RGB")
    found = np.atleast_3d(np.float32(image.resize((args.size, args.size))))
    return np.broadcast_to(found / max(found.max(), 1e-6), (args.size, args.size, 3))


images, labels = [], []
for path in sorted(args.folder.glob("[!.]*/[!.]*")):
    try:
        images.append(pixels(path))
        labels.append(path.parent.name)
    except OSError:
        print(f"{path} is no image that Pillow reads; left out", file=sys.stderr)
classes = sorted(set(labels))
if len(classes) < 2 or len(images) < 10:
    sys.exit(f"it takes 10 images of 2 classes, and there are {len(images)} of {len(classes)}")

keras.utils.set_random_seed(0)
order = np.random.permutation(len(images))
x, y = np.stack(images)[order], np.searchsorted(classes, labels)[order]
held_out = len(x) // 5
model = keras.Sequential(
    [
        keras.Input(x.shape[1:]),
        keras.layers.Conv2D(16, 3, padding="same", activation="relu"),
        keras.layers.MaxPooling2D(),
        keras.layers.Conv2D(32, 3, padding="same", activation="relu"),
        keras.layers.MaxPooling2D(),
        keras.layers.Flatten(),
        keras.layers.Dense(len(classes), activation="softmax"),
    ]
)
model.compile(keras.optimizers.Adam(3e-3), "sparse_categorical_crossentropy", metrics=["accuracy"])
model.fit(x[held_out:], y[held_out:], epochs=args.epochs, verbose=2)
accuracy = model.evaluate(x[:held_out], y[:held_out], verbose=0)[1]
print(f"accuracy: {accuracy:.1%} on {held_out} images that it had not seen")
model.save("model.keras")
Path("metrics.json").write_text(json.dumps({"accuracy": accuracy, "classes": classes}))
