"""Files of records, written by hand from their formats' descriptions."""

import gzip
import io
import struct
import tarfile
from pathlib import Path

import numpy as np

NAMES = ["plane", "car", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "große Laster"]


def pictures(count, seed=0, shape=(3, 32, 32)):
    rng = np.random.default_rng(seed)
    return rng.integers(0, 256, (count, *shape), np.uint8), rng.integers(0, 10, count)


def batch(images, *labels):
    return b"".join(bytes(map(int, own)) + image.tobytes() for image, *own in zip(images, *labels, strict=True))


TRAIN, TEST = pictures(12), pictures(5, seed=1)
CIFAR_10 = {
    "data_batch_1.bin": batch(TRAIN[0][:7], TRAIN[1][:7]),
    "data_batch_3.bin": batch(TRAIN[0][7:], TRAIN[1][7:]),
    "test_batch.bin": batch(*TEST),
    "batches.meta.txt": ("\n".join(NAMES) + "\n\n").encode(),
    "readme.html": b"<p>",
}
CIFAR_100 = {
    "train.bin": batch(TRAIN[0], TRAIN[1], TRAIN[1] * 11),
    "test.bin": batch(TEST[0], TEST[1], TEST[1] * 11),
    "coarse_label_names.txt": "\n".join(f"coarse {n}" for n in range(20)).encode(),
    "fine_label_names.txt": "\n".join(f"fine {n}" for n in range(100)).encode(),
}


def idx(values):
    code = {"uint8": 8, "int16": 11, "float32": 13}[values.dtype.name]
    header = struct.pack(f">HBB{values.ndim}I", 0, code, values.ndim, *values.shape)
    return header + values.astype(values.dtype.newbyteorder(">")).tobytes()


MNIST = {
    "train-images-idx3-ubyte.gz": gzip.compress(idx(TRAIN[0][:, 0]), mtime=0),
    "train-labels-idx1-ubyte.gz": gzip.compress(idx(TRAIN[1].astype(np.uint8)), mtime=0),
    "t10k-images.idx3-ubyte": idx(TEST[0][:, 0]),
    "t10k-labels.idx1-ubyte": idx(TEST[1].astype(np.uint8)),
}


def folder(path, contents):
    Path(path).mkdir(parents=True)
    for name, content in contents.items():
        Path(path, name).write_bytes(content)
    return Path(path)


def archive(contents, inside="cifar-batches-bin"):
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w:gz") as tar:
        for name, content in contents.items():
            member = tarfile.TarInfo(f"{inside}/{name}")
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
    return packed.getvalue()
