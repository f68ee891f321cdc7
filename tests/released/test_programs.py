"""A program that was written against a release keeps working, and gives what it gave."""

import json
from pathlib import Path

import jax
import pytest

from tests.released import program
from tests.released.surface import surface

HERE = Path(__file__).parent
RELEASED = json.loads((HERE / "surface.json").read_text())


@pytest.fixture(scope="module")
def today():
    return surface()


def test_the_program_gives_what_it_gave():
    def flat(results):
        return {str(path): value for path, value in jax.tree.leaves_with_path(results)}

    expected = flat(json.loads((HERE / "program.json").read_text()))
    found = flat(program.results())
    for key, value in expected.items():
        close = pytest.approx(value, rel=1e-4, abs=1e-6) if isinstance(value, float) else value
        assert found[key] == close, key


@pytest.mark.parametrize("kind", ["names", "experiments", "studies"])
def test_no_name_is_gone(today, kind):
    assert set(today[kind]) >= set(RELEASED[kind])


def test_no_flag_is_gone(today):
    for command, flags in RELEASED["flags"].items():
        assert set(today["flags"][command]) >= set(flags), command


@pytest.mark.parametrize("name", RELEASED["signatures"])
def test_every_call_still_binds(today, name):
    then, now = RELEASED["signatures"][name], today["signatures"][name]
    by_name = {argument: (kind, default) for argument, kind, default in now}
    for position, (argument, kind, default) in enumerate(then):
        assert by_name[argument][0] == kind
        assert default in (None, by_name[argument][1])
        assert kind == "KEYWORD_ONLY" or now[position][0] == argument
    added = by_name.keys() - {argument for argument, _, _ in then}
    assert all(by_name[argument][1] is not None for argument in added)
