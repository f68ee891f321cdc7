import json

import pytest

from fl_jax.cli.main import main

COMMAND = "privacy --population 1e4 --cohort-size 100 --rounds 1000 --delta 1e-5"


def test_json_has_the_figure_with_all_that_it_assumes(capsys):
    assert main(f"{COMMAND} --sigma 0.01 --json".split()) == 0
    printed = capsys.readouterr()
    assert printed.err == ""
    assert json.loads(printed.out) == {
        "epsilon": pytest.approx(1.829, rel=0.002),
        "delta": 1e-5,
        "noise_multiplier": 1.0,
        "sigma": 0.01,
        "sampling": "poisson",
        "adjacency": "add-remove",
        "accountant": "pld",
        "noise": "independent",
        "separation": 1,
        "rho": None,
        "server_epsilon": None,
        "mu": pytest.approx(0.456, abs=0.001),
        "best_attack_tpr": pytest.approx(0.0307, abs=0.0001),
    }


def test_a_separation_alone_is_one_gaussian_for_each_turn(capsys):
    assert main(f"{COMMAND} --noise-multiplier 4 --separation 30 --json".split()) == 0
    found = json.loads(capsys.readouterr().out)
    assert (found["sampling"], found["adjacency"]) == ("separated", "zero-out")
    assert found["rho"] == pytest.approx(34 / (2 * 4**2))


def test_printed_figures_are_rounded_to_the_safe_side(capsys):
    assert main(f"{COMMAND} --noise-multiplier 1 --accountant rdp".split()) == 0
    assert capsys.readouterr().out.startswith("ε = 2.11 at δ = 1e-05")  # 2.1014


def test_a_delta_above_one_in_k_draws_a_warning(capsys):
    assert main(f"{COMMAND} --sigma 0.01 --delta 1e-3".split()) == 0
    assert "not below 1/K" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (COMMAND, "one of --noise-multiplier"),
        (f"{COMMAND} --sigma 1 --epsilon 1", "not allowed"),
        (f"{COMMAND} --noise-multiplier 0", "noise_multiplier"),
        (f"{COMMAND} --noise-multiplier nan", "noise_multiplier"),
        (f"{COMMAND} --epsilon -1", "epsilon"),
        (f"{COMMAND} --sigma 1 --cohort-size 20000", "cohort_size"),
        (f"{COMMAND} --sigma 1 --rounds 2.5", "--rounds"),
        ("privacy --sigma 1 --rounds 2", "--population, --cohort-size, --delta"),
        ("privacy --run nowhere", "not a run folder"),
        (f"{COMMAND} --sigma 1 --noise blt --sampling poisson", "use sampling=separated"),
        (f"{COMMAND} --sigma 1 --noise blt --separation 101", "needs 10,100 clients"),
        (f"{COMMAND} --sigma 1 --noise banded", "needs a separation"),
        (f"{COMMAND} --sigma 1 --separation 0", "separation"),
        (f"{COMMAND} --sigma 1 --separation 2 --sampling fixed", "keeps no separation"),
        ("plan --sigma 0 --rounds 2 --delta 1e-5", "sigma"),
        ("audit --canaries 3", "canaries"),
        ("audit --clipping none", "no claim"),
    ],
)
def test_nonsense_is_refused_by_name(arguments, message, capsys):
    assert main(arguments.split()) == 2
    printed = capsys.readouterr()
    assert (printed.out, message in printed.err) == ("", True)


def test_plan_rounds_the_noise_up(capsys):
    grid = "--populations 1000 --cohort-sizes 100"
    assert main(f"plan --sigma 0.01001 --rounds 10 --delta 1e-5 {grid}".split()) == 0
    assert capsys.readouterr().out.splitlines()[-1].split()[:2] == ["100", "1.01"]
