"""The docs keep in step with the code."""

import os
import re
import sys
from pathlib import Path

import pytest

from harness import HAS_RECORDER_FROM, ROOT, SAFELAUNCH, TORCH
from safelaunch_agent.rank.hooks import Hook

README = (ROOT / "README.md").read_text()
WITH_BATCH_SCRIPTS = "slurm", "recovery", "checkpoints"
SHOWN = re.findall(r"(?m)^(safelaunch [^#\n]*)", README)


@pytest.mark.quick
def test_the_option_reference_is_current(lab):
    run = lab.command(sys.executable, ROOT / "scripts/options-page")
    assert run.finish() == 0
    assert run.output == (ROOT / "docs/options.md").read_text(), "rerun scripts/options-page"


@pytest.mark.parametrize("command", SHOWN)
def test_the_readmes_commands(lab, command):
    (lab.folder / "examples").symlink_to(ROOT / "examples")
    path = f"{Path(SAFELAUNCH).parent}{os.pathsep}{lab.env['PATH']}"
    run = lab.command("sh", "-c", command, env={"PATH": path, "CUDA_VISIBLE_DEVICES": ""})
    if "stalled" in command:
        assert run.finish() == 1
        shown = re.search(r"(?s)root cause: rank 1 on \S+ (.*?)```", README)[1]
        if TORCH < HAS_RECORDER_FROM:
            shown = shown[shown.index("it is idle") : shown.index("affected")]
        assert shown in run.output.replace(f"{lab.folder}/examples/", "")
    else:
        assert run.finish() == 0
        losses = [float(each) for each in re.findall(r"loss (\S+)", run.output)]
        assert losses[-1] < losses[0] / 2 and run.notices == []


def test_the_batch_scripts_that_are_shown_are_those_that_the_tests_run():
    page = "".join((ROOT / f"docs/{each}.md").read_text() for each in WITH_BATCH_SCRIPTS)
    scripts = [each.read_text() for each in sorted(ROOT.glob("examples/*.sbatch"))]
    assert sorted(re.findall(r"(?s)```bash\n(#!/bin/bash.*?)```", page)) == sorted(scripts)
    assert re.search(r"(?s)```bash\n(#!/bin/bash.*?)```", README)[1] in scripts


def test_every_page_is_listed_and_every_link_leads_somewhere():
    pages = list(ROOT.glob("docs/*.md"))
    assert SHOWN and all(f"(docs/{page.name})" in README for page in pages)
    for page in (*ROOT.glob("*.md"), *pages):
        for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name} links to {path}"
            assert not anchor or anchor in anchors_of(target), f"{page.name} links to #{anchor}"


def anchors_of(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text().lower())
    return {re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings}


def test_every_hook_is_listed_with_its_reason():
    rows = (ROOT / "docs/inside-a-rank.md").read_text().splitlines()
    for _, name, reason in (hook.value for hook in Hook):
        assert any(f"{name}`" in row and reason in row for row in rows), name
