import pickle
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from reference import assert_exact, each_pixel, enliven, noise, yuv
from torch import nn
from torch.nn import functional as F
from torch7_files import Function, Lua, Storage, View, batch_norm, container, conv, max_pool, save

import patchsweep as ps
from patchsweep.formats.torch7.objects import read_objects

FORMS = [{}, {"text": True}, {"long_bytes": 4}, {"cuda": True}, {"text": True, "cuda": True}]
RECORDED = """batch_norm cadd_table concat conv deconv linear_2d logsoftmax logsoftmax_spatial parallel pool_ave
pool_max prelu reshape reshape_batch reshape_single_sample simple softmax softmax_spatial"""


@pytest.mark.parametrize("name", RECORDED.split())
def test_networks_reproduce_what_torch7_recorded(name, public_data):
    net, x, y = (
        ps.load_torch7(public_data / "t7-opencv" / f"net_{name}_{part}.txt") for part in ("net", "input", "output")
    )
    torch.testing.assert_close(net(x), y, rtol=1e-9, atol=1e-12, equal_nan=True)


def test_contrast_normalisation_reproduces_the_last_pass_that_its_file_holds(public_data):
    path = public_data / "t7-demos" / "face-2013.net"
    stored = read_objects(path).fields["modules"].as_list()
    torch.testing.assert_close(ps.load_torch7(path)(stored[0].fields["input"]), stored[-1].fields["output"])


@pytest.mark.parametrize("name", ["face-2013.net", "face-2014-ascii.net", "face-new-2014.net"])
def test_face_detectors_convert_and_sweep(name, public_data, tmp_path):
    path, image = public_data / "t7-demos" / name, np.random.default_rng(0).integers(0, 256, (3, 23, 37), np.uint8)
    ps.convert(path, 32, tmp_path / "model")
    net, model, grey = ps.load_torch7(path), ps.Model.load(tmp_path / "model"), yuv(image / 255)[:1]
    expected = each_pixel(net, grey, (32, 32))
    assert_exact(model.features(image), expected)
    assert_exact(ps.Sweeper(net, 32)(grey), expected)
    assert ("layer '1' (SpatialNormalization)" in model.unshared) == (name == "face-2013.net")


@pytest.mark.parametrize("form", FORMS, ids=str)
def test_data_comes_back_as_tensors_lists_and_dicts(form, tmp_path):
    shared, cycle = Storage(np.arange(12, dtype=np.float32)), {}
    cycle["self"] = cycle
    data = {
        "list": [1, 2.5, "two\nlines ", "", True, False, []],
        "views": [View(shared, (2, 3), (1, 4), 1), View(shared, (2, 2), (0, 1), 10), View(shared, (), (), 0)],
        "types": [
            np.array([-1, 7]),
            np.array([10, 32, 13], np.uint8),
            np.array([np.nan, -np.inf, 1e-300]),
            np.ones(2, np.float16),
        ],
        "code": [Function(kind, [{"name": "x", "value": 3}]) for kind in (6, 7, 8)],
        "loss": Lua("nn.ClassNLLCriterion", 0, sizeAverage=True, gradInput=Storage([4])),
        3: cycle,
    }
    loaded = ps.load_torch7(save(tmp_path / "data", data, **form))
    assert loaded["list"] == data["list"]
    assert [each.tolist() for each in loaded["views"]] == [[[1, 5, 9], [2, 6, 10]], [[10, 11], [10, 11]], []]
    for actual, expected in zip(loaded["types"], data["types"], strict=True):
        np.testing.assert_array_equal(actual.numpy(), expected, strict=True)
    assert loaded["code"] == [None] * 3
    assert loaded["loss"]["__class__"] == "nn.ClassNLLCriterion"
    assert loaded[3]["self"] is loaded[3]


@pytest.mark.parametrize(
    "change",
    [
        lambda text: text.replace(b"\n", b"\r\n"),
        lambda text: b"\xef\xbb\xbf" + text + b"\n\n",
        lambda text: text.replace(b"\n", b"\r"),
        lambda text: text.rstrip(),
        lambda text: re.sub(rb"(\d)\.(\d)", rb"\1,\2", text),
        lambda text: text.replace(b"inf", b"1.#INF").replace(b"nan", b"-1.#IND"),
        lambda text: text.replace(b"nan", b"-nan(ind)"),
    ],
)
def test_text_files_as_other_systems_write_them(change, tmp_path):
    path = save(tmp_path / "data", [0.25, np.array([1.5, np.nan, -np.inf])], text=True)
    path.write_bytes(change(path.read_bytes()))
    number, values = ps.load_torch7(path)
    np.testing.assert_array_equal([number, *values.tolist()], [0.25, 1.5, np.nan, -np.inf])


W, B = torch.tensor(noise(6, 4, 3, 2)), torch.tensor(noise(6, seed=1))
X = torch.tensor(noise(2, 4, 7, 8, seed=2))
VOLUME, VOLUME_W = torch.tensor(noise(2, 4, 6, 7, 8)), torch.tensor(noise(6, 4, 2, 4, 3))
PLANES = {"nInputPlane": 4, "nOutputPlane": 6, "kH": 3, "kW": 2}
TABLE = np.array([[1.0, 2], [4, 2], [4, 1], [4, 2]])
KERNEL = torch.tensor([[1.0, 2, 1], [2, 4, 2], [1, 2, 1]]) / 64


def blur(*before):
    one_to_one = {
        "nInputPlane": 4,
        "nOutputPlane": 4,
        "kW": 3,
        "kH": 3,
        "connTable": np.arange(1.0, 5).repeat(2).reshape(4, 2),
    }
    padding = Lua("nn.SpatialZeroPadding", pad_l=1, pad_r=1, pad_t=1, pad_b=1)
    mapped = Lua("nn.SpatialConvolutionMap", **one_to_one, weight=KERNEL.repeat(4, 1, 1), bias=torch.zeros(4))
    return [*before, padding, mapped, Lua("nn.Sum", dimension=1), Lua("nn.Replicate", nfeatures=4)]


def contrast(x):
    def mean(values):
        return F.conv2d(values, KERNEL.expand(1, 4, 3, 3), padding=1)

    centred = x - mean(x) / mean(x * 0 + 1)
    return centred / (mean(centred**2).sqrt() / mean(x * 0 + 1)).clamp(min=1e-4)


def connected(x):
    parts = [F.conv2d(x[:, int(i) - 1, None], W[0, row, None, None]) for row, (i, _) in enumerate(TABLE)]
    return torch.cat([parts[2], parts[0] + parts[1] + parts[3]], 1) + B[:2, None, None]


SUBTRACTIVE = Lua("nn.SpatialSubtractiveNormalization", meanestimator=container("Sequential", *blur()))
DIVISIVE = Lua(
    "nn.SpatialDivisiveNormalization",
    meanestimator=container("Sequential", *blur()),
    stdestimator=container("Sequential", *blur(Lua("nn.Square")), Lua("nn.Sqrt")),
    thresholder=Lua("nn.Threshold", threshold=1e-4, val=1e-4),
)
TWO = container("ConcatTable", Lua("nn.Tanh"), Lua("nn.Abs"))
POOL = {"kW": 3, "kH": 2, "dW": 2, "dH": 1}
CUBE = {"kT": 2, "kW": 3, "kH": 4, "dT": 1, "dW": 2, "dH": 3, "padT": 0, "padW": 1, "padH": 2}
LAYERS = [
    (
        Lua("nn.SpatialConvolutionMM", **PLANES, weight=W.flatten(1), bias=B, padding=1),
        lambda x: F.conv2d(x, W, B, 1, 1),
    ),
    (Lua("cudnn.SpatialConvolution", **PLANES, weight=W[:, :2], groups=2), lambda x: F.conv2d(x, W[:, :2], groups=2)),
    (
        Lua("nn.SpatialDilatedConvolution", **PLANES, weight=W, dilationW=3, dilationH=2),
        lambda x: F.conv2d(x, W, dilation=(2, 3)),
    ),
    (
        Lua("nn.SpatialConvolutionMap", **PLANES | {"nOutputPlane": 2}, connTable=TABLE, weight=W[0], bias=B[:2]),
        connected,
    ),
    (
        Lua("nn.VolumetricConvolution", **PLANES | CUBE, weight=VOLUME_W, bias=B),
        lambda x: F.conv3d(x, VOLUME_W, B, (1, 3, 2), (0, 2, 1)),
    ),
    (
        Lua("nn.VolumetricMaxPooling", **CUBE, ceil_mode=True),
        lambda x: F.max_pool3d(x, (2, 4, 3), (1, 3, 2), (0, 2, 1), 1, True),
    ),
    (Lua("cudnn.VolumetricAveragePooling", **CUBE), lambda x: F.avg_pool3d(x, (2, 4, 3), (1, 3, 2), (0, 2, 1))),
    (Lua("nn.SpatialAveragePooling", **POOL), lambda x: 6 * F.avg_pool2d(x, (2, 3), (1, 2))),
    (Lua("cudnn.SpatialAveragePooling", **POOL), lambda x: F.avg_pool2d(x, (2, 3), (1, 2))),
    (
        Lua("nn.SpatialSubSampling", **POOL, weight=B[:4], bias=B[2:]),
        lambda x: 6 * F.avg_pool2d(x, (2, 3), (1, 2)) * B[:4, None, None] + B[2:, None, None],
    ),
    (Lua("nn.SpatialContrastiveNormalization", normalizer=container("Sequential", SUBTRACTIVE, DIVISIVE)), contrast),
    (
        Lua("nn.SpatialCrossMapLRN", size=3, alpha=0.5, beta=0.75, k=2),
        lambda x: F.local_response_norm(x, 3, 0.5, 0.75, 2),
    ),
    (Lua("nn.Dropout", p=0.25, v2=True, train=False), lambda x: x),
    (Lua("nn.Dropout", p=0.25, train=False), lambda x: x * 0.75),
    (Lua("nn.SpatialDropout", p=0.25, train=False), lambda x: x * 0.75),
    (Lua("cudnn.SoftMax"), lambda x: x.flatten(1).softmax(1).view_as(x)),
    (Lua("cudnn.SpatialLogSoftMax"), lambda x: x.log_softmax(1)),
    (Lua("nn.LeakyReLU", negval=0.2, inplace=True), lambda x: F.leaky_relu(x, 0.2)),
    (Lua("nn.CMul", weight=B[:4].view(1, 4, 1, 1)), lambda x: x * B[:4, None, None]),
    (Lua("nn.Add", bias=X[0].flatten()), lambda x: x + X[0]),
    (Lua("nn.Power", pow=3), lambda x: x**3),
    (Lua("nn.View", size=Storage([-1]), numInputDims=3), lambda x: x.flatten(1)),
    (Lua("nn.View", size=Storage([56])), lambda x: x.reshape(8, 56)),
    (Lua("nn.Transpose", permutations=[[2, 3], [3, 4]]), lambda x: x.permute(0, 2, 3, 1)),
    (Lua("nn.Narrow", dimension=3, index=2, length=-2), lambda x: x[:, :, 1:-1]),
    (Lua("nn.Select", dimension=-1, index=2), lambda x: x[..., 1]),
    (Lua("nn.Mean", dimension=2, nInputDims=3), lambda x: x.mean(2)),
    (Lua("nn.Max", dimension=2), lambda x: x.amax(1)),
    (Lua("nn.Padding", dim=1, pad=-2, nInputDim=3, value=1), lambda x: F.pad(x, (0, 0, 0, 0, 2, 0), value=1)),
    (
        Lua("nn.SpatialReflectionPadding", pad_l=1, pad_r=2, pad_t=3, pad_b=0),
        lambda x: F.pad(x, (1, 2, 3, 0), "reflect"),
    ),
    (Lua("nn.SpatialUpSamplingNearest", scale_factor=2), lambda x: x.repeat_interleave(2, 2).repeat_interleave(2, 3)),
    (container("Sequential", TWO, Lua("nn.CSubTable")), lambda x: x.tanh() - x.abs()),
    (
        container("Sequential", TWO, Lua("nn.JoinTable", dimension=1, nInputDims=3)),
        lambda x: torch.cat([x.tanh(), x.abs()], 1),
    ),
    (
        container(
            "Sequential",
            TWO,
            container("ParallelTable", Lua("nn.Exp"), Lua("nn.Sqrt")),
            Lua("nn.SelectTable", index=-1),
        ),
        lambda x: x.abs().sqrt(),
    ),
    (
        container("DepthConcat", Lua("nn.Identity"), max_pool(2), dimension=2),
        lambda x: torch.cat([x, F.pad(F.max_pool2d(x, 2), (2, 2, 2, 2))], 1),
    ),
    (Lua("nn.DataParallelTable", 3, modules=[Lua("nn.Tanh")]), torch.tanh),
]


@pytest.mark.parametrize(("stored", "reference"), LAYERS, ids=lambda each: getattr(each, "name", ""))
def test_layers(stored, reference, tmp_path):
    x = VOLUME if "Volumetric" in stored.name else X
    net = pickle.loads(pickle.dumps(ps.load_torch7(save(tmp_path / "net", stored))))
    torch.testing.assert_close(net(given := x.clone()), reference(x))
    assert given.equal(x)


def test_old_batch_norm_and_shared_weights(tmp_path):
    first, norm = enliven(nn.Sequential(nn.Conv2d(4, 4, 3), nn.BatchNorm2d(4, eps=0.1)))
    flat = Storage(torch.cat([first.weight.flatten(), first.bias]).detach().numpy())

    def views():
        return {"weight": View(flat, (4, 4, 3, 3), (36, 9, 3, 1), 0), "bias": View(flat, (4,), (1,), 144)}

    stored = container("Sequential", conv(first, **views()), batch_norm(norm, old=True), conv(first, **views()))
    net = ps.load_torch7(save(tmp_path / "net", stored, cuda=True))
    assert net[0].weight is net[2].weight
    torch.testing.assert_close(net(X), first(norm(first(X))))
    assert_exact(ps.convert(tmp_path / "net", 5, tmp_path / "m").features(X[0]), each_pixel(net, X[0].numpy(), (5, 5)))


def test_a_network_for_single_samples_converts(tmp_path):
    first, second = nn.Conv2d(4, 2, 3), nn.Conv2d(4, 3, 3)
    joined = container("Concat", conv(first), conv(second), dimension=1)
    last = Lua("nn.Linear", weight=W.view(-1, 2)[:5].T.contiguous(), bias=B[:2])
    path = save(
        tmp_path / "net",
        {"epoch": 3, "model": container("Sequential", joined, Lua("nn.View", size=Storage([-1])), last)},
    )
    net = ps.load_torch7(path)["model"]
    expected = torch.stack([net(patch) for patch in X[0].unfold(1, 3, 1).unfold(2, 3, 1).flatten(1, 2).unbind(1)])
    assert_exact(ps.convert(path, 3).features(X[0])[:, 1:-1, 1:-1].reshape(2, -1).T, expected.detach().numpy())


def nested(depth, make):
    value = Lua("nn.Tanh")
    for _ in range(depth):
        value = make(value)
    return value


def holds_itself():
    net = container("Sequential")
    net.fields["modules"].append(net)
    return net


ONE = Storage(np.ones(1, np.float32))
HUGE = {"nInputPlane": 10**4, "nOutputPlane": 10**4, "kW": 1, "kH": 1}


@pytest.mark.parametrize(
    ("stored", "message"),
    [
        (
            container("Sequential", Lua("nn.Tanh"), container("Concat", Lua("nn.LSTM"), dimension=2)),
            "layer '2.1' is a nn.LSTM",
        ),
        (Lua("stn.Sampler", gradInput=[]), "the network is a stn.Sampler"),
        (Lua("nn.SpatialConvolution", **PLANES, weight=B), "impossible weight"),
        (Lua("nn.SpatialMaxPooling", **POOL | {"kW": 0.5}), "impossible kW"),
        (View(ONE, (2,), (1,), 0), "does not fit its storage"),
        (View(ONE, (10**6, 10**6), (0, 0), 0), "does not fit its storage"),
        (Lua("nn.SpatialConvolution", **HUGE, weight=View(ONE, (10**8,), (0,), 0)), "far more weights"),
        (Lua("nn.SpatialConvolutionMap", **HUGE, weight=B[:1], connTable=TABLE[:1]), "far more weights"),
        (holds_itself(), "past the limit"),
        (nested(50, lambda inner: container("Sequential", inner, inner)), "past the limit"),
        (nested(150, lambda inner: [inner]), "past the limit"),
    ],
    ids=range(11),
)
def test_bad_files_are_named_with_the_cause(stored, message, tmp_path):
    with pytest.raises(ps.Error, match=f"net.t7: .*{message}"):
        ps.load_torch7(save(tmp_path / "net.t7", stored))


def test_a_network_that_asks_for_giant_maps_is_refused(tmp_path):
    growth = [Lua("nn.SpatialUpSamplingNearest", scale_factor=1000)] * 3
    with pytest.raises(ps.Error, match=r"net: .* past the limit"):
        ps.convert(save(tmp_path / "net", container("Sequential", *growth)), 3)


FUZZ = """
import random, resource, signal, sys
from pathlib import Path
import patchsweep as ps

folder, rng, loaded = Path(sys.argv[1]), random.Random(0), 0
seeds = [path.read_bytes() for path in sorted(folder.glob("seed*"))]
ps.convert(folder / "seed0", 9)
in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (in_use + (1 << 30),) * 2)
WORDS = [b"\\xff\\xff\\xff\\x7f", b"\\xff" * 8, b"\\0" * 4, b"\\3\\0\\0\\0", b"\\xf0\\x7f", b"\\xa0\\x40"]
WORDS += [b"999999999\\n", b"-1\\n", b"1e99\\n"]
for case in range(int(sys.argv[2])):
    data = bytearray(rng.choice(seeds))
    for _ in range(rng.randint(1, 3)):
        at, other = rng.randrange(len(data)), rng.randrange(len(data))
        word = rng.choice([rng.choice(WORDS), rng.randbytes(1), b"%d" % rng.randrange(10), data[other : other + 40]])
        data[at : at + rng.choice([len(word)] * 6 + [0, 9, len(data)])] = word
    (folder / "case").write_bytes(data)
    signal.alarm(10)
    try:
        ps.load_torch7(folder / "case")
        loaded += 1
        if loaded % 8 == 0:
            ps.convert(folder / "case", 9)
    except ps.Error as error:
        assert "alloc" not in str(error) and "MemoryError" not in str(error), error
print(loaded)
"""


@pytest.mark.skipif(not Path("/proc/self/statm").exists(), reason="the cap on memory needs Linux")
def test_fuzzed_files_give_only_our_errors_within_a_cap_on_memory_and_time(tmp_path, examples):
    first, norm = nn.Conv2d(1, 2, 2, padding=1), nn.BatchNorm2d(2)
    net = container(
        "Sequential",
        conv(first),
        batch_norm(norm),
        max_pool(2),
        TWO,
        Lua("nn.CAddTable"),
        Lua("nn.Reshape", size=Storage([50])),
    )
    for number, (stored, form) in enumerate(
        (each, form) for each in (net, LAYERS[3][0], LAYERS[10][0], {"f": Function(8, [net])}) for form in FORMS[:3]
    ):
        save(tmp_path / f"seed{number}", stored, **form)
    done = subprocess.run([sys.executable, "-c", FUZZ, tmp_path, str(160 * examples)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert int(done.stdout) > examples
