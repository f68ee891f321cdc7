"""Numbers as people type them."""

import argparse


def count(text: str) -> int:
    """A whole number, also as 1e6 or 1_000_000."""
    try:
        if (value := float(text)).is_integer():
            return int(value)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a whole number such as 2000 or 1e6")
