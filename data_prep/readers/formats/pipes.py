"""Reads what a decoding command, as in Kaldi's `wav.scp`, would give. Nothing is ever run.

Any word that is not known to be harmless is refused, since it might change the sound.
"""

import dataclasses
import posixpath
import re
import shlex
from collections.abc import Callable, Iterator
from pathlib import Path

from ...records import Part
from .numbers import seconds

# Rates, encodings and verbosity: the original's are as good or better.
_FLAC = re.compile(r"-[cdsfF]+|--(stdout|decode|silent|totally-silent|force|decode-through-errors)")
_SPH2PIPE = re.compile(r"-[pua]")
_SOX = re.compile(r"-[DGRqsuU12]|-V\d?|--(no-dither|ignore-length|no-show-progress)")
_SOX_VALUED = ("-t", "--type", "-e", "--encoding", "-b", "--bits", "--endian")
_SOX_OUTPUT_VALUED = ("-r", "--rate", "-c", "--channels")
_FFMPEG = re.compile(r"-(y|vn|nostdin|nostats|hide_banner|bitexact)")
_FFMPEG_VALUED = ("-v", "-loglevel", "-threads")
_FFMPEG_OUTPUT_VALUED = ("-f", "-ar", "-ac", "-ab", "-b:a", "-acodec", "-c:a", "-sample_fmt")
_STREAMS = ("-", "pipe:", "pipe:0", "pipe:1", "/dev/stdin", "/dev/stdout")


class NotUnderstood(Exception):
    """Its text is the word at fault."""


def piped_part(command: str, find: Callable[[str], Path]) -> tuple[str, Part]:
    """The one file that a pipeline reads, as it is written there, and what it makes of that.

    >>> piped_part("sph2pipe -f wav -c 2 a.sph | sox -t wav - -t wav - speed 0.9 |", Path)[1]
    ... # doctest: +ELLIPSIS
    Part(path=PosixPath('a.sph'), start=0, end=None, channels=(1,), ... speed=0.9, gain=1)
    """
    pipeline = _Pipeline()
    try:
        for program, *words in _stages(command):
            if (stage := _PROGRAMS.get(posixpath.basename(program))) is None:
                raise NotUnderstood(program)
            stage(pipeline, iter(words))
    except (ValueError, StopIteration) as error:  # A value is missing, or is no number.
        raise NotUnderstood(command) from error
    if pipeline.file is None:
        raise NotUnderstood(command)
    return pipeline.file, dataclasses.replace(pipeline.part, path=find(pipeline.file))


@dataclasses.dataclass
class _Pipeline:
    file: str | None = None
    part: Part = Part(Path())  # noqa: RUF009

    def reads(self, word: str) -> None:
        """The first stage must read a file, and no later one may."""
        if (word in _STREAMS) == (self.file is None) or re.search(r"^-.|[$`]|://", word):
            raise NotUnderstood(word)
        self.file = self.file or word

    def keeps(self, *channels: int) -> None:
        if self.part.channels and channels != (0,):
            raise NotUnderstood("a second choice of channels")
        self.part = dataclasses.replace(self.part, channels=self.part.channels or channels)


def _stages(command: str) -> Iterator[list[str]]:
    lexer = shlex.shlex(re.sub(r"2> ?/dev/null", "", command), posix=True, punctuation_chars=True)
    lexer.whitespace_split, lexer.commenters = True, ""
    stage: list[str] = []
    for word in (*lexer, "|"):
        if word != "|":
            if not word.strip("();<>|&"):
                raise NotUnderstood(word)
            stage.append(word)
        elif stage:
            yield stage
            stage = []


def _cat(pipeline: _Pipeline, words: Iterator[str]) -> None:
    for word in words:
        pipeline.reads(word)


def _flac(pipeline: _Pipeline, words: Iterator[str]) -> None:
    _cat(pipeline, (word for word in words if not _FLAC.fullmatch(word)))


def _sph2pipe(pipeline: _Pipeline, words: Iterator[str]) -> None:
    for word in words:
        if word == "-f":
            next(words)
        elif word.startswith("-c"):
            pipeline.keeps(int(word[2:] or next(words)) - 1)
        elif word == "-t":
            start, end = (seconds(time) if time else None for time in next(words).split(":"))
            pipeline.part = pipeline.part.between(start or 0, end)
        elif not _SPH2PIPE.fullmatch(word):
            pipeline.reads(word)


def _sox(pipeline: _Pipeline, words: Iterator[str]) -> None:
    has_input = False
    for word in words:
        if word in _SOX_VALUED or (has_input and word in _SOX_OUTPUT_VALUED):
            next(words)
        elif word in ("-v", "--vol", "--volume"):
            pipeline.part = pipeline.part.perturbed(gain=float(next(words)))
        elif _SOX.fullmatch(word) or (has_input and re.fullmatch(r"-[rcb]\d+k?|-twav", word)):
            continue
        elif has_input and word == "-":
            break
        else:
            pipeline.reads(word)
            has_input = True
    for effect in re.split(r" (?=[a-z])", " ".join(words)):
        _sox_effect(pipeline, effect)


def _sox_effect(pipeline: _Pipeline, effect: str) -> None:
    match effect.split():
        case [] | ["rate", *_] | ["channels", "1"] | ["dither", *_] | ["remix", "-"]:
            pass
        case ["remix", channels]:
            pipeline.keeps(*(int(channel) - 1 for channel in channels.split(",")))
        case ["speed", factor]:
            pipeline.part = pipeline.part.perturbed(speed=float(factor))
        case ["vol", factor]:
            pipeline.part = pipeline.part.perturbed(gain=float(factor))
        case ["trim", start]:
            pipeline.part = pipeline.part.between(seconds(start), None)
        case ["trim", start, end]:
            offset = 0 if end.startswith("=") else seconds(start)
            stop = offset + seconds(end.removeprefix("="))
            pipeline.part = pipeline.part.between(seconds(start), stop)
        case _:
            raise NotUnderstood(effect)


def _ffmpeg(pipeline: _Pipeline, words: Iterator[str]) -> None:
    has_input, times = False, dict[str, float]()

    def cut() -> None:
        start = times.get("-ss", 0)
        end = start + times["-t"] if "-t" in times else times.get("-to")
        pipeline.part = pipeline.part.between(start, end)
        times.clear()

    for word in words:
        if word == "-i":
            pipeline.reads(next(words))
            has_input = True
            cut()
        elif word in ("-ss", "-t", "-to"):
            times[word] = seconds(next(words))
        elif word in ("-map_channel", "-af", "-filter:a"):
            value = next(words)
            if not (channel := re.fullmatch(r"(?:0\.0\.|pan=(?:mono|1c)\|c0=c)(\d+)", value)):
                raise NotUnderstood(value)
            pipeline.keeps(int(channel[1]))
        elif word in _FFMPEG_VALUED or (has_input and word in _FFMPEG_OUTPUT_VALUED):
            next(words)
        elif not (_FFMPEG.fullmatch(word) or word in _STREAMS):
            raise NotUnderstood(word)
    cut()


_PROGRAMS = {"cat": _cat, "flac": _flac, "sph2pipe": _sph2pipe, "sox": _sox, "ffmpeg": _ffmpeg}
