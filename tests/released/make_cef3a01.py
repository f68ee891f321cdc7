"""Made stored/cef3a01/ with the code of that release: private runs that were killed.

    PYTHONPATH=SOURCE python -P make_cef3a01.py

It ran in an empty /srv/stored/cef3a01, beside a copy of stored/ad02207/ and make_releases.py. It is
kept as the record of that data. Never run it with later code.
"""

import json
import runpy
from pathlib import Path

earlier = runpy.run_path(str(Path(__file__).with_name("make_releases.py")))
KILLED_IN = {"killed": 6, "killed_after_saving": 4}

if __name__ == "__main__":
    settings = "data: ../ad02207/corpus" + earlier["SHARED"] + earlier["PRIVATE"]
    Path("private.yaml").write_text(settings)
    expected = {}
    for run, number in KILLED_IN.items():
        earlier["kill_in"]([number], [*earlier["SECRET"], f"out={run}"])
        expected[run] = json.loads(earlier["command"]("privacy", "--run", run, "--json"))
        for name in earlier["NOT_KEPT"]:
            earlier["remove"](Path(run, name))
    Path("expected.json").write_text(json.dumps(expected, indent=1) + "\n")
