import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def example(page, number=0):
    code = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)[number]
    exec(code, names := {})
    return names


def test_the_readmes_example_learns_the_mean():
    assert example("README.md")["state"].params.tolist() == pytest.approx([3, 3], abs=0.1)


def test_the_mechanism_with_a_memory_keeps_the_contract():
    assert example("docs/memory.md")["clauses"]["memory"].holds


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=str)
def test_links_between_pages_lead_somewhere(page):
    for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
        assert (page.parent / target).exists(), target


def test_the_tutorials_script_lists_a_folder_of_recordings(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("recordings/ann").mkdir(parents=True)
    Path("recordings/ann/1.wav").touch()
    Path("recordings/ann/1.txt").write_text("Good morning, Bob.\n")
    example("docs/tutorial.md")
    lines = Path("recordings/clips.csv").read_text().splitlines()
    assert lines == ["audio,text,speaker", 'ann/1.wav,"Good morning, Bob.",ann']
