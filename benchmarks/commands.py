"""Train the built-in patch network on a task from make_task.py, predict and score, and time each command.

python benchmarks/commands.py TASK [--seconds S] [--seeds N] [--stack]
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path


def timed(*arguments: object) -> tuple[float, str]:
    began = time.perf_counter()
    done = subprocess.run([sys.executable, *map(str, arguments)], check=True, capture_output=True, text=True)
    return time.perf_counter() - began, done.stdout


def command(*arguments: object) -> tuple[float, str]:
    return timed("-m", "patchsweep", *arguments)


def score_seeds(task: Path, work: Path, seconds: float, seeds: int, stack: list[str]) -> None:
    for seed in range(seeds):
        model, labels = work / f"{seed}.safetensors", work / f"labels{seed}"
        options = "--scribbles", task / "train/scribbles", "--seconds", seconds, "--seed", seed, *stack
        options += "--backbone", "none"
        training, _ = command("train", task / "train/images", *options, "-o", model)
        predicting, _ = command("predict", model, task / "test/images", "-o", labels, *stack)
        scoring, score = command("evaluate", labels, "--masks", task / "test/masks", "--ignore", 0, "--json")
        times = f"train {training:.0f} s, predict {predicting:.1f} s, evaluate {scoring:.1f} s"
        print(f"seed {seed}: mean IoU {json.loads(score)['mean_iou']:.3f}; {times}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("task", type=Path)
    parser.add_argument("--seconds", type=float, default=120)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--stack", action="store_const", const=["--stack"], default=[], help="the task is one volume")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        score_seeds(arguments.task, Path(folder), arguments.seconds, arguments.seeds, arguments.stack)
