"""What the contenders of the `inference` workload share: the JPEG files and the model.

The network is written out here because timm needs torchvision, which is tied to one build of torch.
"""

import hashlib
import subprocess
import sys

import measure
import numpy as np

IMAGES, BATCH, SIDE = measure.scaled(1_600), 16, 224
SOURCE, SINK = "photos", "labels"
MODEL = "timm/resnet18.a1_in1k"


def write_photos():
    """Seeded crops of the two photographs that scikit-learn ships."""
    from PIL import Image
    from sklearn.datasets import load_sample_images

    measure.new_folder(SOURCE)
    photos, random = load_sample_images().images, np.random.default_rng(0)
    for number in range(IMAGES):
        top, left = random.integers(100), random.integers(240)
        crop = photos[number % 2][top : top + 320, left : left + 400]
        Image.fromarray(crop).save(f"{SOURCE}/{number:05}.jpg", quality=90)


class Classifier:
    """ResNet-18, with the weights of timm/resnet18.a1_in1k."""

    def __init__(self):
        from safetensors.torch import load_file

        self.weights = load_file(f"{measure.downloaded(MODEL)}/model.safetensors")

    def __call__(self, images):
        import torch
        from torch.nn import functional

        mean, spread = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])
        with torch.inference_mode():
            x = ((torch.tensor(images) / 255 - mean) / spread).permute(0, 3, 1, 2)
            x = functional.max_pool2d(self.convolve(x, "conv1", "bn1", 2).relu(), 3, 2, 1)
            for layer in range(1, 5):
                x = self.block(x, f"layer{layer}.0", stride=1 if layer == 1 else 2)
                x = self.block(x, f"layer{layer}.1", stride=1)
            head = self.weights["fc.weight"], self.weights["fc.bias"]
            return functional.linear(x.mean((2, 3)), *head).argmax(1).numpy()

    def block(self, x, name, stride):
        y = self.convolve(x, f"{name}.conv1", f"{name}.bn1", stride).relu()
        y = self.convolve(y, f"{name}.conv2", f"{name}.bn2", 1)
        if stride > 1:
            x = self.convolve(x, f"{name}.downsample.0", f"{name}.downsample.1", stride)
        return (x + y).relu()

    def convolve(self, x, convolution, norm, stride):
        from torch.nn import functional

        kernel = self.weights[f"{convolution}.weight"]
        x = functional.conv2d(x, kernel, stride=stride, padding=kernel.shape[-1] // 2)
        parts = ("running_mean", "running_var", "weight", "bias")
        return functional.batch_norm(x, *(self.weights[f"{norm}.{part}"] for part in parts))


def time_inference(classify_all):
    """`classify_all` starts its workers, and writes the columns "path" and "label" to SINK."""
    # In another process, so that no contender finds its imports done.
    subprocess.run([sys.executable, __file__], check=True)
    measure.new_folder(SINK)
    seconds = measure.seconds(classify_all)

    import pyarrow.parquet as pq

    labels = pq.read_table(SINK).sort_by("path")["label"].to_pylist()
    assert len(labels) == IMAGES
    digest = hashlib.sha256(repr(labels).encode()).hexdigest()[:8]
    measure.report(images=IMAGES / seconds, labels=digest)


if __name__ == "__main__":
    write_photos()
