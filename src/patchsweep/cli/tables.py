"""Plain tables of classes and scores. Users' names are printed as they are, never read as markup."""

import sys
from collections.abc import Sequence
from typing import Any


def say(text: str = "") -> None:
    notes.release()
    print(text, flush=True)


def _printable(text: object) -> str:
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in str(text))


class _Notes:
    """Notices wait until the work starts, so that a command which is refused still ends in one line."""

    def __init__(self) -> None:
        self.start()

    def start(self) -> None:
        self._told: set[str] = set()
        self._waiting: list[str] = []
        self._holds = True

    def add(self, message: str) -> None:
        if message not in self._told:
            self._told.add(message)
            self._waiting.append(message)
            if not self._holds:
                self.release()

    def take(self) -> list[str]:
        """Those that wait, ready to print. Later ones are printed at once."""
        waiting, self._waiting, self._holds = self._waiting, [], False
        return [f"note: {_printable(message)}" for message in waiting]

    def release(self) -> None:
        for line in self.take():
            print(line, file=sys.stderr, flush=True)


notes = _Notes()


def complain(message: object) -> None:
    print(f"error: {_printable(message)}", *(f"({note})" for note in notes.take()), file=sys.stderr)


def _in_words(value: Any) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{name}: {_in_words(each)}" for name, each in value.items())
    if isinstance(value, list):
        return ("; " if isinstance(value[0], list) else ", ").join(map(_in_words, value))
    return "yes" if value is True else f"{value:.10g}" if isinstance(value, float) else str(value)


def show_facts(source: object, facts: dict[str, Any]) -> None:
    say(_printable(source))
    for name, value in facts.items():
        say(f"  {name:{max(map(len, facts))}}  {_printable(_in_words(value))}")


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def show_table(*rows: Sequence[str]) -> None:
    """The first column is aligned left, and the others right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for name, *cells in rows:
        say("  " + "  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])]))


def show_score(score: dict[str, Any]) -> None:
    show_table(("class", "IoU"), *((name, f"{iou:.3f}") for name, iou in score["iou"].items()))
    say(
        f"Mean IoU {score['mean_iou']:.3f}, pixel error {score['pixel_error']:.2%} on {count(score['pixels'], 'pixel')}"
    )


def show_confusion(score: dict[str, Any]) -> None:
    rows = [["true \\ predicted", *score["classes"], "(other)"]]
    for name, counts, other in zip(score["classes"], score["confusion"], score["predicted_other"], strict=True):
        rows.append([name, *(f"{number:,}" for number in (*counts, other))])
    say("Confusion matrix:")
    show_table(*(row if any(score["predicted_other"]) else row[:-1] for row in rows))


def show_model(model: Any) -> None:
    """The layers that `--layer` can stop at, and what the model takes and gives."""
    from patchsweep.geometry import show_shape  # which loads NumPy, and --help need not

    graph, rows = model.graphs[0], [("layer", "operation", "output")]
    for node in (node for node in graph.nodes[1:] if node.output_of):
        rows.append((node.output_of[0], node.options.get("function", node.op), show_shape((node.channels, *node.size))))
    show_table(*rows)
    scales = ",".join(show_shape(scale if min(scale) < max(scale) else scale[:1]) for scale in model.scales)
    patches = f"{show_shape(graph.patch)} patches of {model.preprocess.colour or 'stored'} values at scale {scales}"
    say(f"{count(graph.features * len(model.scales), 'feature')} from {patches}")
    if model.unshared:
        say(f"Patches will run in batches, since {model.unshared}")


def show_training(record: dict[str, Any]) -> None:
    steps = count(record["steps"], "step")
    say(f"Interrupted after {steps}; kept the best model so far" if record["interrupted"] else f"Trained for {steps}")
    if record["score"]:
        say(f"Score on {record['held_out']} held out:")
        show_score(record["score"])
    else:
        say("No labels were held out, so there is no score")
