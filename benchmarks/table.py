"""One table of every command and public call, on a small and a large input, beside a peer or a floor.

    python benchmarks/table.py FOLDER [WORD ...]

Linux only. With words, it runs the rows whose names hold one. FOLDER keeps the inputs. A call's time is the median of
three warm turns, and its peak is resident memory above what was held before, in its first turn. A command's time is the
lesser of two runs, and its peak is the whole process's. A floor is the bare work, without checks, for scale.
"""

import functools
import itertools
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import calls
import inputs
import networks
from memory import resident
from timing import take_turns

import patchsweep as ps

HERE = Path(__file__).parent.absolute()
_numbers = itertools.count()
# Run from a small process, since a child's peak starts at its parent's size.
_LAUNCHER = """import os, subprocess, sys, time
began, process = time.perf_counter(), subprocess.Popen(sys.argv[1:], stdout=subprocess.DEVNULL)
_, status, usage = os.wait4(process.pid, 0)
print(time.perf_counter() - began, usage.ru_maxrss * 1024)
sys.exit(bool(status))"""


def run_command(line: str) -> tuple[float, float]:
    """OUT stands for a new name, and COLD for an empty cache of kernels."""
    line = line.replace("OUT", f"{OUTPUTS}/{next(_numbers)}").replace("script ", f"{HERE / 'scripts.py'} ")
    cache = {"NUMBA_CACHE_DIR": tempfile.mkdtemp(dir=OUTPUTS)} if line.startswith("COLD") else {}
    words = line.removeprefix("COLD").replace("patchsweep ", "-m patchsweep ", 1).split()
    environment = os.environ | cache | {"PYTHONPATH": str(HERE), "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(
        [sys.executable, "-c", _LAUNCHER, sys.executable, *words], env=environment, capture_output=True, text=True
    )
    if done.returncode:
        raise SystemExit(f"{line} failed:\n{done.stderr}")
    return tuple(map(float, done.stdout.split()))


def commands() -> Iterator[tuple[str, str, str, str, str]]:
    """A name, its input, its line, and the name and line of a peer or a floor."""
    torch, onnx = ("floor: `import torch`", "-c__import__('torch')"), "ONNX Runtime and Pillow"
    yield "--help", "", "patchsweep --help", "floor: Python", "-cpass"
    yield "predict", "64²", "patchsweep predict default.model small.png -o OUT.png", *torch
    yield "predict, compiling", "64²", "COLD patchsweep predict default.model small.png -o OUT.png", *torch
    for model, size, source in (
        ("default", "1,000 of 64²", "many"),
        ("patch", "1,000 of 64²", "many"),
        ("default", "2048x3072", "large.png"),
        ("patch", "2048x3072", "large.png"),
    ):
        own, peer = (
            f"patchsweep predict {model}.model {source} -o OUT{source[5:]}",
            f"script predict {model}.onnx {source} OUT",
        )
        yield f"predict, {model} model", size, own, onnx, peer
    yield "features", "64²", "patchsweep features patch.model small.png -o OUT.zarr", *torch
    yield (
        "features",
        "2048x3072",
        "patchsweep features patch.model large.png -o OUT.zarr",
        "ONNX Runtime and Zarr",
        "script features features.onnx large.png OUT",
    )
    for size, source in (("64²", "small"), ("2048x3072", "large")):
        yield (
            "evaluate",
            size,
            f"patchsweep evaluate {source}-guess --masks {source}-truth",
            "scikit-learn",
            f"script evaluate {source}-guess {source}-truth",
        )
        yield (
            "inspect",
            size,
            f"patchsweep inspect {source}.png",
            "floor: `import tifffile`",
            "-c__import__('tifffile')",
        )
        own = f"patchsweep train {source}.png --masks {source}-truth/a.png --seconds 10 -o OUT"
        yield (
            "train --seconds 10",
            size,
            own,
            "floor: the budget, and `import timm`",
            "-c__import__('timm');__import__('time').sleep(10)",
        )
    for size, source in (("100 of 64²", "few-classes"), ("10,000 of 64²", "classes")):
        yield "pack", size, f"patchsweep pack {source} --size 32 -o OUT", "torchvision", f"script pack {source} OUT"
        yield (
            "pretrain --seconds 5",
            size.replace("64", "32"),
            f"patchsweep pretrain {source}.records --seconds 5 -o OUT",
            "floor: the budget, and `import torch`",
            "-c__import__('torch');__import__('time').sleep(5)",
        )
    for name in ("vgg52", "wide100"):
        yield "convert", f"`{name}`", f"patchsweep convert networks:{name} -o OUT", *torch
        yield (
            "export",
            f"`{name}`",
            f"patchsweep export {name}.model -o OUT.onnx",
            "`torch.onnx.export`",
            f"script export {name} OUT.onnx",
        )
    yield "demo", "", "patchsweep demo OUT", *torch


def prepare() -> None:
    inputs.write_files()
    for name, backbone in (("default", None), ("patch", "none")):
        model = ps.train("middle.png", masks="middle-truth/a.png", steps=60, holdout=0, backbone=backbone, device="cpu")
        model.save(f"{name}.model", overwrite=True)
        ps.export(model, f"{name}.onnx")
    ps.export(model, "features.onnx", features=True)
    for name in ("vgg52", "wide100"):
        net, _, patch = getattr(networks, name)()
        ps.convert(net, patch, f"{name}.model")
    for source in ("few-classes", "classes"):
        ps.pack(source, f"{source}.records", size=32)


def show(name: str, size: str, seconds: float, peak: float, other: str, others_seconds: float) -> None:
    own, theirs = (f"{each:.3g} s" if each >= 0.1 else f"{each * 1000:.2g} ms" for each in (seconds, others_seconds))
    ratio = "" if other.startswith("floor") else f"{others_seconds / seconds:.1f}x"
    print(f"| {name} | {size} | {own} | {peak / 1e6:,.0f} MB | {other} | {theirs} | {ratio} |", flush=True)


def main(words: list[str]) -> None:
    def is_wanted(name: str) -> bool:
        return not words or any(word in name for word in words)

    if not Path("classes.records").exists():
        prepare()
    print("| What | Input | Time | Peak | Peer or floor | Its time | Lead |\n|---|---|---|---|---|---|---|")
    for make in filter(lambda each: is_wanted(f"call {each.__name__}"), calls.ALL):
        for name, size, own, other, theirs in make():
            Path("/proc/self/clear_refs").write_text("5")
            before, began = resident("VmRSS"), time.perf_counter()
            own()
            peak, rounds = max(resident("VmHWM") - before, 0), 3 if time.perf_counter() - began > 0.05 else 9
            seconds = take_turns({"own": own, "other": theirs}, rounds, lambda *_: None, pause=0.05)
            show(f"`{name}`", size, seconds["own"], peak, other, seconds["other"])
    best = functools.cache(lambda line: min(run_command(line) for _ in range(2)))
    for name, size, own, other, theirs in filter(lambda row: is_wanted(f"command {row[0]}"), commands()):
        show(
            f"`patchsweep {name.replace(',', '`,', 1)}" + "`" * ("," not in name),
            size,
            *best(own),
            other,
            best(theirs)[0],
        )


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir(exist_ok=True)
    os.chdir(sys.argv[1])
    with tempfile.TemporaryDirectory(dir=".") as OUTPUTS:
        main(sys.argv[2:])
