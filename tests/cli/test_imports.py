"""A command works where the packages that it does not use are missing or broken."""

import subprocess
import sys

_PROGRAM = """
import sys
sys.modules.update(dict.fromkeys({missing}))  # To import one of these now fails.
from fl_jax.cli.main import main
{setup}
sys.exit(main({arguments}))
"""
# The first check is the only kind that reads speech, and one block compiles soonest.
_ONE_CHECK = """
import itertools
from fl_jax.training.doctor import examination
checks_for = examination.checks_for
examination._SIDE_BY_SIDE.append("model.blocks=1")
examination.checks_for = lambda placement: itertools.islice(checks_for(placement), 1)
examination.Placement.matmul_rate = lambda placement, dtype: 1e12
"""


def run_without(missing, arguments, setup=""):
    program = _PROGRAM.format(missing=missing.split(), arguments=arguments, setup=setup)
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_doctor_needs_nothing_that_reads_scores_or_stores():
    missing = "array_record av jiwer matplotlib orbax requests soundfile soxr tensorflow_datasets"
    run_without(missing, ["doctor"], _ONE_CHECK)


def test_synthesis_needs_no_decoder(tmp_path):
    arguments = ["prepare", "synthetic", "--speakers", "2", "--out", str(tmp_path / "corpus")]
    setup = "from fl_jax.data_prep.readers import synthetic; synthetic.HELD_OUT_SPEAKERS = 2"
    run_without("av jiwer matplotlib soxr", arguments, setup)
