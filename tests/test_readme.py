import re
import sys
from pathlib import Path

import numpy as np

import sdm_jax
from sdm_jax.main import main
from tests.helpers import flags, write_frames
from tests.pictures import filmed

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_the_python_examples_run_on_a_smoke_export(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    small = flags({"steps": 2, "features.projection": 24, "model.joint": True})
    assert main(["train", "--config=smoke", *small]) == 0
    assert main(["probe", "--config=smoke", *small]) == 0
    assert main(["export", "--model=runs/smoke", "--out=models/quick"]) == 0
    assert main(["export", "--out=models/builtin"]) == 0
    write_frames(tmp_path / "clip.mp4", filmed(0.02, 0.01, frames=6), rate=3)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.delitem(sys.modules, "modeling_sdm", raising=False)
    text = "".join((ROOT / name).read_text("utf-8") for name in ("README.md", "docs/pytorch.md"))
    text = text.partition("## Loading with transformers")[0]
    motions = []
    for example in re.findall("```python\n(.*?)```", text, re.DOTALL):
        exec(example, names := {})
        motions.append(np.array(names["motion"]))
    in_jax, in_pytorch, smoke = motions
    assert in_jax.shape == (2, 5, 72) and np.abs(in_jax - in_pytorch).max() < 5e-3
    np.testing.assert_allclose(smoke, sdm_jax.load("runs/smoke").encode("clip.mp4"), atol=1e-3)


def test_every_link_leads_to_a_file_and_a_heading():
    links = [
        (p, x)
        for p in PAGES
        for x in re.findall(r'(?<!")\]\((?!http)(.*?)\)', p.read_text("utf-8"))
    ]
    assert len(links) > len(PAGES)
    for page, link in links:
        name, _, anchor = link.partition("#")
        target = page.parent / (name or page.name)
        assert target.exists(), f"{page.name}: {link}"
        if anchor:
            headings = re.findall("^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            anchors = [re.sub(r"[^\w -]", "", x.lower()).replace(" ", "-") for x in headings]
            assert anchor in anchors, f"{page.name}: {link}"
