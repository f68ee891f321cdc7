"""Train and test an experiment; the same command again resumes it."""

import argparse

from fl_jax.privacy.statement import statement


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("experiment", nargs="?", help="a shipped name or a YAML file; none to list")
    parser.add_argument("overrides", nargs="*", default=[], metavar="key=value")


def main(arguments: argparse.Namespace) -> None:
    if arguments.experiment is None:
        from fl_jax.training.config_files import shipped_names

        print(*shipped_names(), sep="\n")
        return
    from fl_jax.training.run import run

    summary = run(arguments.experiment, arguments.overrides)
    test, speech = summary["test"], " on synthetic speech" if summary["synthetic"] else ""
    print(f"test WER {test['wer']:.1f}%, CER {test['cer']:.1f}%{speech}")
    print(statement(summary["privacy"]))
    if larger := summary["privacy"].get("extrapolated"):
        print(
            f"not this model's: {larger['population']:,} clients in cohorts of "
            f"{larger['cohort_size']:,} would have {statement(larger)}"
        )
    print(summary["out"])
