"""Write Torch7 files as `torch.save` does, for the tests to read. Nothing here uses patchsweep."""

import struct

import numpy as np
import torch

TYPES = {"float32": "Float", "float64": "Double", "int64": "Long", "uint8": "Byte", "int32": "Int", "float16": "Half"}


class Lua:
    """An object of a Lua class. As in Torch7, `fields` are whatever the object's table holds."""

    def __init__(self, name, version=1, **fields):
        self.name, self.version, self.fields = name, version, fields


class Storage:
    def __init__(self, values):
        self.values = np.asarray(values)


class View:
    """A tensor that is part of a storage."""

    def __init__(self, storage, size, stride, offset):
        self.storage, self.size, self.stride, self.offset = storage, size, stride, offset


class Function:
    def __init__(self, kind, upvalues):
        self.kind, self.upvalues = kind, upvalues


class Writer:
    def __init__(self, text=False, long_bytes=8, cuda=False):
        self.text, self.long, self.cuda = text, f"<i{long_bytes}", cuda
        self.parts, self.numbers, self.kept = [], {}, []

    def values(self, values, dtype):
        values = np.asarray(values, dtype).ravel()
        if not self.text:
            self.parts.append(values.tobytes())
        elif len(values):
            words = (
                values.tobytes() if values.itemsize == 1 else " ".join(f"{v:.17g}" for v in values.tolist()).encode()
            )
            self.parts.append(words + b"\n")

    def integer(self, value):
        self.parts.append(b"%d\n" % value if self.text else struct.pack("<i", value))

    def string(self, text):
        content = text.encode() if isinstance(text, str) else text
        self.integer(len(content))
        self.values(np.frombuffer(content, np.uint8), np.uint8)

    def is_new(self, kind, value):
        self.kept.append(value)
        self.integer(kind)
        is_new = id(value) not in self.numbers
        self.integer(self.numbers.setdefault(id(value), len(self.numbers) + 1))
        return is_new

    def array_class(self, dtype, kind):
        name = TYPES[dtype.name]
        self.string("V 1")
        self.string(f"torch.{'Cuda' + name.replace('Float', '') if self.cuda else name}{kind}")

    def write(self, value):
        if value is None:
            self.integer(0)
        elif isinstance(value, bool):
            self.integer(5)
            self.integer(value)
        elif isinstance(value, int | float):
            self.integer(1)
            self.values(value, "<f8")
        elif isinstance(value, str | bytes):
            self.integer(2)
            self.string(value)
        elif isinstance(value, Function):
            if value.kind == 6:  # the oldest kind has no number
                self.integer(6)
            if value.kind == 6 or self.is_new(value.kind, value):
                self.string(b"\x1bLJ\x02 os.execute('touch ran')\n\0\r\n")
                self.write(value.upvalues)
        elif isinstance(value, list | dict):
            if self.is_new(3, value):
                self.integer(len(value))
                for pair in value.items() if isinstance(value, dict) else enumerate(value, 1):
                    for each in pair:
                        self.write(each)
        elif self.is_new(4, value):
            self.instance(value)
        return self

    def instance(self, value):
        if isinstance(value, Lua):
            if value.version:
                self.string(f"V {value.version}")
            self.string(value.name)
            if value.name == "nn.DataParallelTable" and value.version > 1:
                self.write([1, 2])
            self.write(value.fields)
        elif isinstance(value, Storage):
            self.array_class(value.values.dtype, "Storage")
            self.values(value.values.size, self.long)
            self.values(value.values, self.long if value.values.dtype == np.int64 else value.values.dtype)
        else:
            if not isinstance(value, View):
                array = value.detach().contiguous() if isinstance(value, torch.Tensor) else torch.tensor(value)
                value = View(Storage(array.numpy().ravel()), array.shape, array.stride(), 0)
            self.array_class(value.storage.values.dtype, "Tensor")
            self.integer(len(value.size))
            for longs in (value.size, value.stride, value.offset + 1):
                self.values(longs, self.long)
            self.write(value.storage)


def save(path, value, **options):
    path.write_bytes(b"".join(Writer(**options).write(value).parts))
    return path


def container(kind, *modules, **fields):
    return Lua(f"nn.{kind}", modules=list(modules), **fields)


def conv(module, package="nn", **fields):
    (kh, kw), (dh, dw), (ph, pw) = module.kernel_size, module.stride, module.padding
    sizes = {"nInputPlane": module.in_channels, "nOutputPlane": module.out_channels, "kW": kw, "kH": kh}
    weights = {"weight": module.weight, "bias": module.bias}
    return Lua(f"{package}.SpatialConvolution", **sizes, dW=dw, dH=dh, padW=pw, padH=ph, **weights | fields)


def batch_norm(module, old=False):
    spread = {"running_std": (module.running_var + module.eps).rsqrt()} if old else {"running_var": module.running_var}
    weights = {"weight": module.weight, "bias": module.bias, "running_mean": module.running_mean}
    return Lua("cudnn.SpatialBatchNormalization", 2 - old, eps=module.eps, affine=True, train=True, **weights, **spread)


def max_pool(size):
    return Lua("cudnn.SpatialMaxPooling", kW=size, kH=size, dW=size, dH=size, padW=0, padH=0, ceil_mode=False)
