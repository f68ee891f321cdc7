"""The report's tables that set runs or speakers against each other, always on the same speech."""

from collections.abc import Iterator, Sequence

from fl_jax.evaluation.reports.groups import Group, grouped
from fl_jax.evaluation.reports.tables import paired_row, speakers_text
from fl_jax.speech.scores.speaker_errors import SpeakerErrors, interval_text, paired

# A fact with more values than this is a name, or a number.
_MOST_GROUPS = 20

# A heading, and the rows under it.
Table = tuple[str, list[dict[str, str]]]


def against_start(groups: Sequence[Group]) -> Iterator[Table]:
    rows = [
        {"run": run.folder.path.name, "split": role} | paired_row(start["change"], "start", "end")
        for group in groups
        for run in group.runs
        for role, start in (run.summary or {}).get("start", {}).items()
        if not group.in_study
    ]
    if rows:
        yield "WER against the starting model, as it came", rows


def differences(groups: Sequence[Group]) -> Iterator[Table]:
    """Against the first. A study's own table has the same for its arms."""
    scored = (group for group in groups if group.errors and not group.in_study)
    for data, (first, *others) in grouped(scored, lambda group: group.test_data).items():
        rows = [
            {"runs": other.name} | paired_row(paired(*both), "baseline", "WER")
            for other in others
            if (both := errors_of(first, other))
        ]
        if rows:
            yield f"Against {first.name}, on {data}", rows


def by_speaker_group(groups: Sequence[Group]) -> Iterator[Table]:
    """A model with noise stands beside its nearest twin without. Others stand alone."""
    for group in groups:
        if group.errors is None:
            continue
        twin = _twin_without_noise(group, groups)
        if twin and (both := errors_of(twin, group)):
            heading = f"What privacy cost {group.name}, against {twin.name}, on {group.test_data}"
            if also := _other_differences(group, twin):
                heading = (
                    f"{group.name} against {twin.name}, on {group.test_data}. "
                    f"Besides the noise, they differ in {', '.join(also)}"
                )
            yield heading, _costs(*both, _speaker_groups(group))
        else:
            yield f"{group.name}, on {group.test_data}", _wers(group.errors, _speaker_groups(group))


def errors_of(first: Group, second: Group) -> tuple[SpeakerErrors, SpeakerErrors] | None:
    """If both have hypotheses, for the same speech."""
    one, other = first.errors, second.errors
    return (one, other) if one and other and one.is_paired_with(other) else None


def _twin_without_noise(private: Group, groups: Sequence[Group]) -> Group | None:
    own = private.runs[0].settings

    def could_be(other: Group) -> bool:
        same = all(other.runs[0].settings[key] == own[key] for key in ("mode", "init_from"))
        return same and other.test_data == private.test_data and not other.privacy["sigma"]

    def distance(other: Group) -> tuple[int, int]:
        in_all = sum(own.get(key) != value for key, value in other.runs[0].settings.items())
        return len(_other_differences(private, other)), in_all

    twins = filter(could_be, groups) if private.privacy["sigma"] else ()
    return min((twin for twin in twins if twin.errors), key=distance, default=None)


def _other_differences(private: Group, plain: Group) -> list[str]:
    """The settings that privacy does not account for."""
    own, other = private.runs[0].settings, plain.runs[0].settings
    of_privacy = ("privacy.", "clipping.", "sampling", *private.tuned)
    return [key for key in own if own[key] != other.get(key) and not key.startswith(of_privacy)]


def _speaker_groups(group: Group) -> dict[str, list[str]]:
    transcripts = next(run.transcripts for run in group.runs if run.transcripts)
    found: dict[str, list[str]] = {}
    for fact in transcripts.facts:
        if len(own := transcripts.groups(fact)) <= _MOST_GROUPS:
            found |= {f"{fact}: {label}": speakers for label, speakers in own.items()}
    return found


def _costs(
    plain: SpeakerErrors, private: SpeakerErrors, groups: dict[str, list[str]]
) -> list[dict[str, str]]:
    found = {
        "all": paired(plain, private),
        "each one's worst tenth": paired(plain, private, worst_decile=True),
        **{name: paired(plain.only(own), private.only(own)) for name, own in groups.items()},
    }
    return [{"group": name} | paired_row(x, "no noise", "private") for name, x in found.items()]


def _wers(errors: SpeakerErrors, groups: dict[str, list[str]]) -> list[dict[str, str]]:
    def row(name: str, speakers: int, wer: float, interval: list[float] | None) -> dict[str, str]:
        scores = {"WER": f"{wer:.1f}", "95% interval": interval_text(interval)}
        return {"group": name, "speakers": speakers_text(speakers)} | scores

    parts = {"all": errors} | {name: errors.only(own) for name, own in groups.items()}
    everyone, *rest = (row(name, len(x.names), x.wer(), x.interval()) for name, x in parts.items())
    worst = row("the worst tenth", -(-len(errors.names) // 10), errors.worst_decile_wer(), None)
    return [everyone, worst, *rest]
