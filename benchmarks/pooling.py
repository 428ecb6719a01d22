"""Time max_pool3d beside PyTorch's operator, eager and compiled.

    python benchmarks/pooling.py [--shapes 3x32x48x64x72 ...] [--small] [--dtype bfloat16] [--windows 4/4 1x2x2/1 ...]

Each case is a window, a layout, and forward alone or with backward. The engines take turns on the same noise, each
one's median counts, and every result must equal eager PyTorch's. --small runs inputs from 100,000 elements up, beside
eager PyTorch alone.
"""

import argparse
import functools
import itertools
import statistics
from collections.abc import Callable

import torch
from timing import take_turns
from torch.nn import functional

import patchsweep as ps

LARGE = ["3x32x48x64x72", "2x16x40x64x64", "1x64x30x125x125", "16x128x14x14x14"]
SMALL = [
    "1x32x12x16x17",
    "2x64x8x10x10",
    "8x256x4x4x4",
    "1x1x47x47x47",
    "1x3x16x48x48",
    "2x24x20x30x31",
    "4x16x32x32x32",
]
LAYOUTS = {"contiguous": torch.contiguous_format, "channels-last": torch.channels_last_3d}
ELEMENTS_A_TURN = 40_000_000  # so that a turn outlasts the threads' waking


def sizes(text: str) -> int | tuple[int, ...]:
    numbers = tuple(map(int, text.split("x")))
    return numbers if len(numbers) > 1 else numbers[0]


def time_case(x: torch.Tensor, window: str, with_backward: bool, compiles: bool, rounds: int) -> dict[str, float]:
    """Seconds a call. `window` is kernel/stride or kernel/stride/padding."""
    arguments, x = [*map(sizes, window.split("/"))], x.detach().requires_grad_(with_backward)
    pools = {
        "eager": lambda x: functional.max_pool3d(x, *arguments),
        "patchsweep": lambda x: ps.max_pool3d(x, *arguments),
    }
    if compiles:
        torch.compiler.reset()
        pools["compiled"] = torch.compile(pools["eager"], dynamic=False)
    # Whole numbers add up exactly, in whatever order.
    gradient = torch.randint_like(pools["eager"](x), -4, 4)
    calls = max(ELEMENTS_A_TURN // (x.numel() + 4 * gradient.numel()), 1)

    def turn(pool: Callable[[torch.Tensor], torch.Tensor], calls: int) -> torch.Tensor:
        for _ in range(calls):
            result = None  # frees the last one
            result = torch.autograd.grad(pool(x), x, gradient)[0] if with_backward else pool(x)
        return result

    expected = turn(pools["eager"], 1)

    def check(engine: str, result: torch.Tensor) -> None:
        if not result.equal(expected):
            raise SystemExit(f"wrong values from {engine}")

    engines = {engine: functools.partial(turn, pool, calls) for engine, pool in pools.items()}
    return {engine: seconds / calls for engine, seconds in take_turns(engines, rounds, check, pause=0).items()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--shapes", nargs="+")
    parser.add_argument("--windows", nargs="+", default=["2/2", "3/2", "2x3x3/1"])
    parser.add_argument("--small", action="store_true")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    ratios: dict[str, dict[str, list[float]]] = {}
    for shape, layout in itertools.product(options.shapes or (SMALL if options.small else LARGE), LAYOUTS):
        x = torch.randn(sizes(shape)).to(getattr(torch, options.dtype)).contiguous(memory_format=LAYOUTS[layout])
        for window, with_backward in itertools.product(options.windows, (False, True)):
            case = f"{window:8} {layout:14} {'with backward' if with_backward else 'forward':14}"
            seconds = time_case(x, window, with_backward, not options.small, options.rounds)
            own = seconds.pop("patchsweep")
            for peer, time in seconds.items():
                ratios.setdefault(peer, {}).setdefault(case, []).append(time / own)
            peers = "".join(f"{peer:>10} {time * 1e3:8.3f} ms {time / own:5.1f}x" for peer, time in seconds.items())
            print(f"{shape:16} {case} {own * 1e3:8.3f} ms{peers}", flush=True)
    for peer, cases in ratios.items():
        print(f"\nOver {peer} PyTorch: geometric mean, and least")
        for case, values in (cases | {"all": [*itertools.chain(*cases.values())]}).items():
            print(f"  {case:40}{statistics.geometric_mean(values):6.2f}{min(values):6.2f}")
