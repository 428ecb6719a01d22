import ctypes
import io
import math
import mmap
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from reference import assert_exact
from torch import nn
from torch.nn import functional

import patchsweep as ps
from patchsweep.kernels import winners
from patchsweep.kernels.memory import Recycler
from patchsweep.pooling import operators
from patchsweep.pooling.layers import max_pool
from patchsweep.pooling.plan import plan_for

DTYPES = [torch.float32, torch.float64, torch.bfloat16, torch.float16]
LAYOUTS = [torch.contiguous_format, torch.channels_last_3d]
WINDOW = (3, 2, 3), (2, 1, 2), (1, 0, 1), (1, 1, 1), True


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def check(x, *window, rank=3):
    """The reference is contiguous: for a channels-last window of -inf, PyTorch can give an index outside it."""
    x, standard = x.detach().requires_grad_(), getattr(functional, f"max_pool{rank}d")
    window = (*window, *(None, 0, 1, False)[len(window) - 1 :])
    expected, winning = standard(x.contiguous(), *window, True)
    values, indices = max_pool(x, rank, *window, True)
    assert_same((values, indices, max_pool(x.detach(), rank, *window, False)), (expected, winning, expected))
    assert values.signbit()[values == 0].equal(expected.signbit()[values == 0])
    if not standard(torch.zeros(x.shape), *window).isinf().any():  # PyTorch's gradient would leave an empty window
        gradient = torch.randn(values.shape).to(x.dtype)
        assert_same(torch.autograd.grad(values, x, gradient), torch.autograd.grad(expected, x, gradient))
    return values


def awkward(shape, dtype=torch.float32, share_of_minus_inf=0.1):
    """Full of ties, both zeros, NaN and infinities."""
    x, draw = (torch.randint(-2, 3, shape) * torch.randn(shape).sign()).to(dtype), torch.rand(shape)
    x[draw < share_of_minus_inf], x[draw > 0.97], x[draw > 0.985] = -math.inf, math.inf, math.nan
    return x


@pytest.fixture(params=["gather", "add"])
def each_backward(request, monkeypatch):
    estimate = winners.cycles_to_add
    monkeypatch.setattr(winners, "cycles_to_add", lambda *a: estimate(*a) * (1e-4 if request.param == "add" else 1e9))
    plan_for.cache_clear()
    yield
    plan_for.cache_clear()


@given(st.integers(0, 2**32))
def test_random_poolings_equal_torch(each_backward, seed):
    rng = np.random.default_rng(seed)
    torch.manual_seed(seed)
    rank = int(rng.choice([3, 3, 3, 2, 1]))
    kernel, stride = (rng.integers(1, [4, 4, rng.choice([4, 4, most])])[-rank:] for most in (12, 40))
    dilation, padding = rng.integers(1, rng.choice([2, 4]), rank), rng.integers(kernel // 2 + 1) * rng.integers(2)
    size = ((kernel - 1) * dilation + 1 - 2 * padding).clip(1) + rng.integers([6, 6, rng.choice([6, 90])])[-rank:]
    shape = (rng.integers(1, 3), rng.choice([1, 2, 3, 16, 20, 64]), *size)
    x = awkward((*shape[:-1], shape[-1] + rng.integers(2)), DTYPES[rng.integers(4)], rng.choice([0.1, 0.9]))
    x = (x.movedim(1, -1).contiguous().movedim(-1, 1) if rng.integers(2) else x)[..., : size[-1]]
    window = (tuple(sizes.tolist()) for sizes in (kernel, stride, padding, dilation))
    check(x if rng.integers(4) else x[0], *window, bool(rng.integers(2)), rank=rank)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("window", [(2,), (3, 2, 1), ((2, 3, 3), 1)])
def test_threads_change_nothing_and_the_layout_is_kept(window, layout, set_threads, each_backward):
    x = awkward((1, 5, 23, 29, 37)).contiguous(memory_format=layout)
    for threads in (1, 2, 7):
        set_threads(threads)
        assert check(x, *window).stride() == functional.max_pool3d(x, *window).stride()
    x.requires_grad_()
    assert torch.autograd.grad(ps.max_pool3d(x, *window).sum(), x)[0].stride() == x.stride()


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x[..., ::3],
        lambda x: x[::2, 1:4, 1:, ::2, 2:],
        lambda x: x.transpose(2, 4),
        lambda x: x.transpose(0, 1),
        lambda x: x[:1, :1].expand(3, 4, -1, -1, -1),
        lambda x: x[..., :1, :1].expand(-1, -1, -1, 6, 6),
        lambda x: torch.complex(x, x).conj().imag,  # negated lazily
        lambda x: x[0],
        lambda x: x[:0],
        lambda x: nn.Parameter(x),
    ],
)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_strides(view, layout):
    x = view(torch.randn(3, 5, 7, 8, 9).contiguous(memory_format=layout))
    assert check(x, 2).stride() == functional.max_pool3d(x, 2).stride()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("at_the_end", [False, True])
def test_edges_of_memory_are_never_crossed(dtype, at_the_end, each_backward):
    def fenced(tensor):
        """A copy that touches a page which can't be read."""
        memory = mmap.mmap(-1, 66 * mmap.PAGESIZE)
        address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
        for page in (0, 65):
            assert not ctypes.pythonapi.mprotect(ctypes.c_void_p(address + page * mmap.PAGESIZE), mmap.PAGESIZE, 0)
        start = 65 * mmap.PAGESIZE - tensor.nbytes if at_the_end else mmap.PAGESIZE
        flat = torch.frombuffer(memory, dtype=tensor.dtype, count=tensor.numel(), offset=start)
        return flat.as_strided(tensor.shape, tensor.stride()).copy_(tensor)

    for layout in LAYOUTS:
        x = torch.randn(2, 3, 5, 4, 19).to(dtype).contiguous(memory_format=layout).requires_grad_()
        expected = functional.max_pool3d(x, *WINDOW)
        values, codes = operators.forward(fenced(x.detach()), *WINDOW)
        gradient = operators.backward(fenced(values), fenced(codes), x.shape, layout != LAYOUTS[0], *WINDOW)
        assert_same((values, gradient), (expected, *torch.autograd.grad(expected, x, values)))


@pytest.mark.parametrize("filling", [math.nan, -math.inf])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_window_without_a_number_keeps_its_gradient_inside(filling, layout):
    x = torch.full((1, 3, 4, 4, 4), filling).contiguous(memory_format=layout).requires_grad_()
    ps.max_pool3d(x, 2).sum().backward()
    corner = int(math.isnan(filling))
    assert x.grad[..., corner::2, corner::2, corner::2].eq(1).all()
    assert x.grad.sum() == 3 * 8


def test_a_window_of_padding_alone_has_no_gradient():
    x = torch.randn(1, 2, 2, 3, 2, dtype=torch.float64, requires_grad=True)
    window = (1, 1, 2), 1, (0, 0, 1), (1, 1, 3)
    values = check(x, *window)
    assert values.isneginf().all()
    seed = torch.ones_like(values, requires_grad=True)
    (gradient,) = torch.autograd.grad(ps.max_pool3d(x, *window), x, seed, create_graph=True)
    assert not gradient.any()
    assert not torch.autograd.grad(gradient.sum(), seed)[0].any()


@pytest.mark.parametrize(("kernel", "bytes_each"), [(2, 1), ((4, 8, 8), 1), (7, 2), (40, 2), (41, 4)])
def test_only_codes_are_kept_for_the_gradient(kernel, bytes_each, each_backward):
    source, kept = torch.randn(1, 2, 42, 42, 42, requires_grad=True), []
    x = source + torch.arange(42.0)[:, None, None] * 9  # so that the last cells win
    check(x, kernel, 1 if kernel in (40, 41) else None)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t.untyped_storage().nbytes()), id):
        values = ps.max_pool3d(x, kernel)
        with torch.no_grad():
            ps.max_pool3d(x, kernel)
    assert kept == [values.numel() * bytes_each]
    storage = weakref.ref(x.untyped_storage())
    del x
    assert storage() is None


@pytest.mark.parametrize("layout", LAYOUTS)
def test_gradcheck(layout):
    x = torch.randn(1, 2, 4, 3, 5, dtype=torch.float64).contiguous(memory_format=layout).requires_grad_()
    extras = {"check_forward_ad": True, "check_batched_grad": True}
    assert torch.autograd.gradcheck(lambda x: ps.max_pool3d(x, *WINDOW), x, **extras)
    assert torch.autograd.gradgradcheck(lambda x: ps.max_pool3d(x, *WINDOW) ** 2, x)


@pytest.mark.parametrize("shape", [(2, 3, 5, 6, 7), (3, 5, 6, 7)])
@pytest.mark.parametrize("channels_last", [False, True])
def test_opcheck(shape, channels_last):
    x = torch.randn(shape)
    x = x.movedim(-4, -1).contiguous().movedim(-1, -4) if channels_last else x
    values, codes = operators.forward(x, *WINDOW)
    for operator, arguments in [
        (operators.forward, (x, *WINDOW, False)),
        (operators.forward, (x.clone().requires_grad_(), *WINDOW)),
        (operators.backward, (values.requires_grad_(), codes, shape, channels_last, *WINDOW)),
        (operators.indices, (codes, shape, channels_last, *WINDOW)),
    ]:
        assert set(torch.library.opcheck(operator, arguments).values()) == {"SUCCESS"}


def networks():
    convolution = nn.Conv3d(2, 4, 3)
    return (nn.Sequential(convolution, pool(3, 2), nn.ReLU(inplace=True)) for pool in (ps.MaxPool3d, nn.MaxPool3d))


def test_compiles_whole_at_any_size():
    (net, standard), graphs = networks(), []
    watched = torch.compile(net, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    compiled = torch.compile(net, fullgraph=True, dynamic=True, backend="aot_eager")
    for size in (7, 10):
        x = torch.randn(2, 2, size, size + 1, 9, requires_grad=True)
        assert_same(*(torch.autograd.grad(each(x).square().sum(), x) for each in (compiled, standard)))
    assert_same(watched(x), standard(x))
    assert "patchsweep.max_pool3d" in graphs[0].code
    with_indices = torch.compile(ps.MaxPool3d(2, return_indices=True), fullgraph=True, backend="aot_eager")
    assert_same(with_indices(x), functional.max_pool3d(x, 2, return_indices=True))


def reloaded(module, save, load, **options):
    save(module, file := io.BytesIO())
    file.seek(0)
    return load(file, **options)


def test_saves_and_loads():
    (net, standard), x = networks(), torch.randn(2, 2, 7, 8, 9)
    program = torch.export.export(net, (x,))
    assert "patchsweep.max_pool3d" not in str(program.graph)
    for copy in (
        pickle.loads(pickle.dumps(net)),
        reloaded(net, torch.save, torch.load, weights_only=False),
        reloaded(program, torch.export.save, torch.export.load).module(),
        torch.fx.symbolic_trace(net),
    ):
        assert_same(copy(x), standard(x))


def test_torchscript_records_the_standard_operator(torchscript):
    (net, standard), x = networks(), torch.randn(2, 2, 7, 8, 9)
    for program in (torchscript.script(net), torchscript.trace(net, x)):
        assert "patchsweep::" not in str(program.inlined_graph)
        assert_same(reloaded(program, torchscript.save, torchscript.load)(x), standard(x))


@pytest.mark.parametrize(
    "use",
    [
        lambda pool, x: torch.vmap(lambda x: pool(x, 2))(x),
        lambda pool, x: torch.func.grad(lambda x: pool(x, 2).sum())(x),
        lambda pool, x: torch.autograd.grad(pool(x.requires_grad_(), 2).sgn().sum(), x),  # a lazy zero gradient
        lambda pool, x: torch.inference_mode()(lambda: pool(x + 1, 2))(),
        lambda pool, x: torch.autocast("cpu")(lambda: pool(x.bfloat16(), 2))(),
        lambda pool, x: pool((x * 99).long(), 2),
        lambda pool, x: torch.tensor(pool(x.to("meta"), 3, 2, 1, ceil_mode=True).shape),
        lambda pool, x: pool(x, [2], [], [0, 1, 0], np.int64(1)),
        lambda pool, x: pool(x, 5, ceil_mode=True),
        lambda pool, x: functional.max_unpool3d(*pool(x, 2, return_indices=True), 2),
    ],
)
def test_is_a_drop_in(use):
    x = torch.randn(2, 3, 4, 4, 4)
    assert_same(use(ps.max_pool3d, x), use(functional.max_pool3d, x))


def test_large_results_are_ordinary_tensors_and_never_share_memory():
    x = torch.randn(1, 4, 40, 90, 100, requires_grad=True)
    expected = functional.max_pool3d(x, 2, 1)
    kept = ps.max_pool3d(x, 2, 1)[0].detach()
    with ThreadPoolExecutor(3) as threads:
        assert all(threads.map(lambda n: ps.max_pool3d(x + n, 2, 1).equal(expected + n), range(6)))
    assert_same(kept, expected[0])
    assert_same(*(torch.autograd.grad(values.sum(), x) for values in (ps.max_pool3d(x, 2, 1).relu_(), expected.relu())))


def test_dropped_buffers_are_held_only_within_the_limits():
    recycler = Recycler(most_buffers=2, most_bytes=100)
    for size in (10, 20, 30, 101):
        recycler.lend(np.zeros(size, np.uint8))
    assert [recycler.take(size) is not None for size in (10, 20, 101)] == [False, True, False]
    recycler.lend(np.zeros(80, np.uint8))
    assert [recycler.take(size) is not None for size in (30, 80, 80)] == [False, True, False]


def test_offsets_past_2_to_the_31():
    """Only the pages that are touched take memory."""
    flat = torch.frombuffer(mmap.mmap(-1, (1 << 32) + (1 << 20)), dtype=torch.bfloat16)
    x = flat.as_strided((1, 1, 3, 4, 40), (0, 0, (1 << 30) + 999, 40, 1))
    check(x.copy_(torch.randn(x.shape)), 2, 1)


def test_a_network_that_holds_it_is_swept():
    net, standard = (nn.Sequential(*each, nn.Flatten(), nn.Linear(4 * 8, 2)) for each in networks())
    standard[-1], volume = net[-1], torch.randn(2, 9, 10, 11)
    expected = ps.Sweeper(standard, 7)(volume)
    assert_exact(ps.Sweeper(net, 7)(volume), expected)
    assert_exact(ps.densify(net, 7)(volume[None])[0].detach().numpy(), expected[:, 3:-3, 3:-3, 3:-3])


@pytest.mark.parametrize(
    ("shape", "arguments", "cause"),
    [
        ((1, 1, 4, 2, 4), (3,), "4x2x4 is smaller than the window of 3x3x3"),
        ((1, 4, 4, 4), (3, 1, 0, 2), "smaller than the window of 5x5x5"),
        ((1, 4, 4, 4), (2, 0), "stride=0"),
        ((1, 4, 4, 4), (2, (1, 0, 1)), r"stride=\(1, 0, 1\)"),
        ((1, 4, 4, 4), ((2, 2),), "kernel_size"),
        ((1, 4, 4, 4), (2.0,), "kernel_size=2.0"),
        ((1, 4, 4, 4), (2, 2, 2), "at most half"),
        ((1, 4, 4, 4), (2, 2, -1), "padding=-1"),
        ((4, 4, 4), (2,), r"shape \(4, 4, 4\), but \(N, C, D, H, W\)"),
        ((1,) * 6, (1,), "shape"),
        ((2, 0, 4, 4, 4), (2,), "no empty axis"),
    ],
)
@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_bad_arguments(shape, arguments, cause, device):
    with pytest.raises(ps.Error, match=cause) as raised:
        ps.max_pool3d(torch.zeros(shape, device=device), *arguments)
    assert isinstance(raised.value, RuntimeError)


def test_the_operators_check_what_they_are_given():
    x = torch.randn(1, 1, 5, 5, 5, requires_grad=True)
    with pytest.raises(ps.Error, match="codes must have the shape"):
        operators.forward(x, *WINDOW, False)[0].sum().backward()
    with pytest.raises(ps.Error, match="int64"):
        operators.forward(x.long(), *WINDOW)
    with pytest.raises(ps.Error, match="must be a tensor"):
        ps.max_pool3d(x.numpy(force=True), 2)
