"""Score a model: WER and CER, overall and by speaker."""

import argparse
import json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "run", metavar="MODEL", help="a run, an export, a saved folder or hf:ORG/NAME"
    )
    parser.add_argument("--data", help="a prepared folder (the run's own)")
    parser.add_argument("--split", help="a split of it (the run's test split)")
    parser.add_argument("--json", action="store_true")


def main(arguments: argparse.Namespace) -> None:
    from fl_jax.inference.scoring import evaluate

    result = evaluate(arguments.run, arguments.data, arguments.split)
    if arguments.json:
        print(json.dumps(result))
        return
    speech = " of synthetic speech" if result["synthetic"] else ""
    print(
        f"{result['split']} WER {result['wer']:.1f}%, CER {result['cer']:.1f}% "
        f"on {result['utterances']:,} utterances{speech}\n\n WER %  CER %   words  speaker"
    )
    for speaker, scores in result["speakers"].items():
        print(f"{scores['wer']:6.1f} {scores['cer']:6.1f} {scores['words']:7d}  {speaker}")
