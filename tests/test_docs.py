import re
from pathlib import Path

import doc_files
import pytest

import patchsweep as ps
from patchsweep.cli.main import app
from patchsweep.formats import atomic

ROOT = Path(__file__).parent.parent
PAGES = {page.name: page for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]}


def examples(name, language="python"):
    return re.findall(rf"```{language}\n(.*?)```", PAGES[name].read_text(encoding="utf-8"), re.DOTALL)


@pytest.mark.parametrize("name", sorted(filter(examples, PAGES)))
def test_examples_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("patchsweep.learn.demo._STEPS", 5)
    names = {}
    for example in examples(name):
        exec(example, names)
    assert "ps" in names


def commands(name):
    """Each block's, without synopses and those that need a cluster. The tutorial's blocks follow one another."""
    blocks = [
        re.findall(r"^patchsweep (.*?)(?: +#.*)?$", block.replace("\\\n", ""), re.M) for block in examples(name, "sh")
    ]
    blocks = [
        [re.sub(r"[][]", "", line) for line in block if not re.search("IMAGES|PATH|--scheduler", line)]
        for block in blocks
    ]
    return [[line for block in blocks for line in block]] if name == "tutorial.md" else [*filter(None, blocks)]


@pytest.mark.parametrize("name, lines", [(name, lines) for name in sorted(PAGES) for lines in commands(name)])
def test_commands_run(name, lines, run, in_a_folder, monkeypatch):
    for setting in ("demo._STEPS", "pretrain.DEFAULT_STEPS", "frozen.DEFAULT_STEPS"):
        monkeypatch.setattr(f"patchsweep.learn.{setting}", 2)
    doc_files.write(name)
    for line in lines:
        for output in re.findall(r"-o (\S+)", line):
            atomic.remove(Path(output))
        run(re.sub(r" --seconds \d+", "", line) + " --steps 2" * line.startswith("train"))


def test_the_reference_has_every_name_and_command():
    wanted = [f"ps.{name}" for name in ps.__all__] + [
        f"patchsweep {each.callback.__name__}" for each in app.registered_commands
    ]
    assert [name for name in wanted if f"`{name}" not in PAGES["reference.md"].read_text(encoding="utf-8")] == []


@pytest.mark.parametrize("name", sorted(PAGES))
def test_links_lead_somewhere(name):
    targets = re.findall(r"\]\((?!https:)([^)#]+)", PAGES[name].read_text(encoding="utf-8"))
    assert [target for target in targets if not (PAGES[name].parent / target).exists()] == []
