"""A module for each command."""

import argparse
from typing import Any


def options(arguments: argparse.Namespace) -> dict[str, Any]:
    """What the user gave, for a function whose keywords are named as the command's flags."""
    return {key: x for key, x in vars(arguments).items() if x is not None and key != "json"}
