"""What an export says of itself, to programs and to people. Neither names a path or a speaker."""

import dataclasses
from typing import Any

from fl_jax.models.pretrained.hub import is_hub_name
from fl_jax.privacy.accounting.accountant import GUARANTEED
from fl_jax.privacy.accounting.caveats import TEACHING, Reason
from fl_jax.privacy.accounting.statement import against_whom, best_attack, delta_text, rounded_up
from fl_jax.runs.export.trainings import EXPORT_FORMAT, trainings
from fl_jax.runs.ledger.ledger import Ledger, NoGuarantee
from fl_jax.runs.stored_run import TrainedRun

_UNIT = "one speaker, with all of their speech, as the corpus tells speakers apart"
_NOT_COVERED = (
    "any other run on the same speakers, and any choice of settings that no study made",
    "speakers of the dev and test splits, and any that were treated as public",
    "the number of speakers",
    "any language model that it is decoded with",
    "what remains of the gap between floating-point noise and ideal Gaussian noise",
)
_PRETRAINING = "whatever the starting model had heard before: ε covers the fine-tuning alone"
_KEEP_AS_IT_IS = (
    "To train on from it with fl-jax, give this folder as it is. A copy that PEFT has saved "
    "again has no ε. One that it has merged passes for a public model, and a later ε would leave "
    "this training out."
)


def privacy_record(run: TrainedRun, weights_sha256: str) -> dict[str, Any]:
    """The contents of privacy.json. It counts every round that the run has written."""
    run.require_consistent()
    return {
        "format_version": EXPORT_FORMAT,
        "weights_sha256": weights_sha256,
        **_published(run.ledger),
        "unit": _UNIT,
        "not_covered": [*_before_this_run(run), *_NOT_COVERED],
        "starting_model": _starting_model(run),
        "trainings": trainings(run.speaker_uses(run.ledger.rounds)),
    }


def model_card(privacy: dict[str, Any], library: str | None, weights_file: str) -> str:
    """`library` is the other one that loads it, if there is one."""
    start = privacy["starting_model"]
    header = ["pipeline_tag: automatic-speech-recognition"]
    if library:
        header.append(f"library_name: {library}")
    if is_hub_name(start["name"]):
        header.append(f"base_model: {start['name'].partition(':')[2]}")
    details = [f"{key} `{start[key]}`" for key in ("revision", "weights_sha256") if start.get(key)]
    since = ", as earlier runs of fl-jax left it" if start["trained_since"] else ""
    loaders = f"`from_pretrained` of {library}, or with " if library else ""
    paragraphs = [
        "\n".join(["---", *header, "---"]),
        "# Speech recogniser",
        f"Trained with fl-jax. Load this folder with {loaders}`fl_jax.load_model`.",
        f"Starting model: {', '.join([start['name'], *details])}{since}.",
        "## Privacy",
        *_guarantee(privacy),
        "`privacy.json` has the same, with the mechanism of each training behind this model. Both "
        f"describe only the `{weights_file}` whose SHA-256 is `{privacy['weights_sha256']}`.",
    ]
    if library == "peft":
        paragraphs.append(_KEEP_AS_IT_IS)
    return "\n\n".join(paragraphs) + "\n"


def _published(ledger: Ledger) -> dict[str, Any]:
    found = ledger.if_published()
    if isinstance(found, NoGuarantee):
        if found.reason is Reason.STARTING_MODEL:  # The particulars name its folder.
            found = dataclasses.replace(found, particulars=None)
        return found.to_json()
    content = found.to_json() | {"rounds_counted": ledger.rounds_counted}
    if found.secret_seed:
        return content
    reason = Reason.UNRECORDED_SEED if found.secret_seed is None else Reason.KNOWN_SEED
    return content | dict.fromkeys(GUARANTEED) | {"reason": str(reason)}


def _guarantee(privacy: dict[str, Any]) -> list[str]:
    if privacy["epsilon"] is None:
        return [
            f"**This model has no ε**, and may reveal its training speech: {privacy['reason']}."
        ]
    claim = [
        f"**ε = {rounded_up(privacy['epsilon'])} at δ = {delta_text(privacy['delta'])}**, under "
        f"{privacy['adjacency']} adjacency. The unit of privacy is {privacy['unit']}."
    ]
    if privacy["separation"] != 1:
        claim.append(
            f"The noise was {privacy['noise']}, and no speaker took part sooner than "
            f"{privacy['separation']:,} rounds after their last."
        )
    clauses = [against_whom(privacy), *privacy.get("scope", ())]
    claim += [f"{clause[0].upper()}{clause[1:]}." for clause in clauses if clause]
    not_covered = "\n".join(f"- {item}" for item in privacy["not_covered"])
    return ["\n".join(claim), best_attack(privacy), "ε does not cover:", not_covered]


def _before_this_run(run: TrainedRun) -> list[str]:
    """Whose speech is in the weights, and outside ε."""
    found = [_PRETRAINING] if run.model.is_pretrained else []
    if teacher := run.recorded.other_teacher:
        found.append(f"{TEACHING}: {teacher if is_hub_name(teacher) else 'a saved folder'}")
    elif run.lineage.pretrained and not run.model.is_pretrained:
        found.append(TEACHING)
    for use in (*run.lineage.apart(), *run.lineage.facing(run.uses_of_choice).apart()):
        how = "**without any guarantee**" if use.mechanism is None else "with an ε of its own"
        found.append(f"other speakers, who were used for {use.shaped} {how}")
    return list(dict.fromkeys(found))


def _starting_model(run: TrainedRun) -> dict[str, Any]:
    """The first one. `trained_since` says that other runs lie between that and this run."""
    if run.model.is_pretrained:
        since = "seed_round" in run.record or any(x.speakers is None for x in run.lineage.earlier)
    else:
        since = bool(run.recorded.init_from)
    return {"trained_since": since} | run.model.ancestor()
