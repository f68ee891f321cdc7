"""The synthesiser's words, and the sounds that they are made of."""

from typing import NamedTuple


class Phone(NamedTuple):
    """An articulatory target, for a man's vocal tract. The three sources are amplitudes."""

    f1_hz: float
    f2_hz: float
    f3_hz: float
    voicing: float = 0.0
    aspiration: float = 0.0  # noise at the glottis, which the formants shape
    frication: float = 0.0  # noise at a constriction, which has a band of its own
    frication_hz: float = 4000.0
    frication_width_hz: float = 2000.0
    f4_hz: float = 3500.0


PHONES = {
    "silence": Phone(400, 1500, 2500),
    # Vowels and glides, in ARPAbet.
    "iy": Phone(280, 2250, 3000, voicing=1.0),
    "ih": Phone(400, 1950, 2550, voicing=1.0),
    "ey": Phone(480, 2000, 2600, voicing=1.0),
    "eh": Phone(560, 1750, 2500, voicing=1.0),
    "ah": Phone(640, 1200, 2400, voicing=1.0),
    "ax": Phone(490, 1450, 2500, voicing=0.7),
    "aa": Phone(750, 1150, 2450, voicing=1.0),
    "ao": Phone(550, 820, 2450, voicing=1.0),
    "ow": Phone(460, 900, 2350, voicing=1.0),
    "uw": Phone(310, 900, 2250, voicing=0.9),
    "w": Phone(300, 620, 2200, voicing=0.6),
    "r": Phone(400, 1150, 1550, voicing=0.7),
    "n": Phone(230, 1450, 2600, voicing=0.35),
    # Fricatives.
    "s": Phone(320, 1500, 2650, frication=0.35, frication_hz=5200, frication_width_hz=800),
    "z": Phone(260, 1500, 2650, 0.25, frication=0.2, frication_hz=5000, frication_width_hz=800),
    "f": Phone(340, 1000, 2200, frication=0.09, frication_hz=2200, frication_width_hz=2500),
    "v": Phone(250, 1000, 2200, 0.25, frication=0.06, frication_hz=2200, frication_width_hz=2500),
    "th": Phone(320, 1400, 2600, frication=0.08, frication_hz=5000, frication_width_hz=2200),
    # The bursts of stops, and the breath after them. The closure is a silence.
    "t": Phone(350, 1700, 2650, frication=0.45, frication_hz=3600, frication_width_hz=900),
    "k": Phone(300, 2000, 2500, frication=0.4, frication_hz=2100, frication_width_hz=400),
    "hh": Phone(380, 1500, 2400, aspiration=0.25),
}

# Each phone with its share of the word's duration.
PRONUNCIATIONS: dict[str, tuple[tuple[str, int], ...]] = {
    "zero": (("z", 3), ("iy", 3), ("r", 2), ("ow", 4)),
    "one": (("w", 3), ("ah", 4), ("n", 3)),
    "two": (("t", 2), ("hh", 2), ("uw", 7)),
    "three": (("th", 3), ("r", 3), ("iy", 5)),
    "four": (("f", 3), ("ao", 5), ("r", 3)),
    "five": (("f", 3), ("aa", 4), ("ih", 2), ("v", 2)),
    "six": (("s", 4), ("ih", 4), ("silence", 2), ("k", 1), ("s", 4)),
    "seven": (("s", 3), ("eh", 3), ("v", 2), ("ax", 2), ("n", 2)),
    "eight": (("ey", 4), ("iy", 3), ("silence", 2), ("t", 2)),
    "nine": (("n", 3), ("aa", 4), ("ih", 2), ("n", 3)),
}
