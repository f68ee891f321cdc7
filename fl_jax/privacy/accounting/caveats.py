"""Why a run has no ε, and what its ε leaves out. Runs store these words, so they cannot change."""

import enum
from collections.abc import Iterable


class Reason(enum.StrEnum):
    """Why there is no ε."""

    NO_NOISE = "no noise"
    IID = "under an IID partition, one speaker feeds many clients"
    UNNAMED = "the corpus names no speakers, so one person may feed many clients"
    LOOKS_SPLIT = (
        "the corpus looks as if one person is split into several speakers. Prepare it with "
        "--speaker-map, to say who is who"
    )
    STARTING_MODEL = "a starting model may have used these speakers without one"
    CONTRADICTION = "its records disagree about its rounds"
    NOT_CHOSEN = (
        "it is a trial of a random search that has not chosen it. If it is the best, run the same "
        "`fl-jax sweep` again"
    )
    UNCOVERED_CHOICE = (
        "`tune` chose it or a model behind it, and no ε covers the say that its clients may have "
        "had: as dev speakers, or in another run"
    )
    # These two hold for an export alone. A run states its ε, with a note on the seed.
    KNOWN_SEED = (
        "its noise, or that of a model before it, came from a known seed, so anyone with the "
        "settings can remove it. Train anew without privacy.secret_seed=false"
    )
    UNRECORDED_SEED = "it was not recorded whether its noise came from a secret seed"

    @classmethod
    def of_stored(cls, words: str, otherwise: "Reason") -> "Reason":
        """Words that name a folder or a count are no member's own."""
        return next((reason for reason in cls if reason == words), otherwise)


# In an export's list of what ε does not cover. A run that starts from the export looks for it.
TEACHING = "whatever a public teacher had heard"


class Scope(enum.StrEnum):
    """What a statement of ε has to add, on account of a starting model, a search or the corpus."""

    FINE_TUNING = "it covers the fine-tuning alone, not what the pretrained model has heard"
    VOUCHED = "it assumes that the exported starting model never used these speakers"
    SEARCHED = "it leaves out the random search that chose this model: quote that study's total ε"
    WHILE_HIDDEN = "it holds only while the other trials, and their number, stay unpublished"
    BROWSER = (
        "it covers one client_id of Common Voice, which may be only one of a person's browsers"
    )
    # These two begin a clause, which goes on with the particulars.
    PUBLIC = "it does not cover the other speakers who were taken as public"
    ONE_NAME = "it covers one speaker name"


_LABELS = {
    Scope.FINE_TUNING: "fine-tuning alone",
    Scope.VOUCHED: "speakers vouched new",
    Scope.PUBLIC: "not public speakers",
    Scope.SEARCHED: "not the search",
    Scope.WHILE_HIDDEN: "other trials unpublished",
    Scope.BROWSER: "one client_id",
    Scope.ONE_NAME: "people may be split",
}


def scope_kind(scope: str) -> str:
    """Those clauses in a word or two each."""
    return ", ".join(label for clause, label in _LABELS.items() if clause in scope)


def with_search_counted(scope: Iterable[str]) -> list[str]:
    """The clauses of an ε that includes the random search."""
    return list(dict.fromkeys(str(Scope.WHILE_HIDDEN if x == Scope.SEARCHED else x) for x in scope))
