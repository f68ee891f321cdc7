"""Reads a prepared folder, without the cost of importing tensorflow-datasets."""

import json
import threading
import zipfile
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, SupportsIndex, overload

import numpy as np
from google.protobuf import descriptor_pb2, message_factory, text_format

from fl_jax.data_prep.audio.stored import Waveform, decode_flac, recording_digest
from fl_jax.data_prep.errors import CorpusError, require_utf8
from fl_jax.data_prep.storage import layout, upgrade
from fl_jax.data_prep.storage.layout import Index
from fl_jax.paths import local_path

_DAMAGED = "is missing or damaged. Copy or prepare the corpus again."
# The part of tf.train.Example that the store uses: a map from names to byte strings.
_EXAMPLE_SCHEMA = """
name: "example.proto"
message_type { name: "Example" field { name: "features" number: 1 type_name: "Features" } }
message_type {
  name: "Features"
  field { name: "entries" number: 1 type_name: "Entry" label: LABEL_REPEATED }
}
message_type {
  name: "Entry"
  field { name: "name" number: 1 type: TYPE_STRING }
  field { name: "feature" number: 2 type_name: "Feature" }
}
message_type { name: "Feature" field { name: "bytes_list" number: 1 type_name: "BytesList" } }
message_type { name: "BytesList" field { name: "value" number: 1 type: TYPE_BYTES } }
"""
_Example = message_factory.GetMessages(
    [text_format.Parse(_EXAMPLE_SCHEMA, descriptor_pb2.FileDescriptorProto())]
)["Example"]


@dataclass(frozen=True)
class Utterance:
    """A recording: `text` is normalised, and `audio` is float32 mono at 16 kHz.

    `id` is the corpus's own name for it, or else its file's. `transcript` is the text as it came.
    """

    speaker: str
    text: str
    audio: Waveform
    id: str = ""
    transcript: str = ""


class Shard:
    """One ArrayRecord file. It opens at the first read, and any thread may read it."""

    def __init__(self, path: Path) -> None:
        require_utf8(path)
        self._path = path
        self._reader: Any = None
        self._lock = threading.Lock()

    def flac(self, position: int) -> bytes:
        # Here, since made-up speech has no shards.
        from array_record.python.array_record_module import ArrayRecordReader

        try:
            with self._lock:
                if self._reader is None:
                    # The defaults suit a sequential pass, and read megabytes around each record.
                    self._reader = ArrayRecordReader(
                        str(self._path),
                        "readahead_buffer_size:0,max_parallelism:0",
                        file_reader_buffer_size=2**15,
                    )
                record = self._reader.read([position])[0]
        except (RuntimeError, IndexError) as error:
            if self._path.exists():
                self._path.open("rb").close()  # If the system refuses it, that is the cause.
            raise CorpusError(f"{self._path} {_DAMAGED}") from error
        entries = _Example.FromString(record).features.entries
        return next(entry.feature.bytes_list.value for entry in entries if entry.name == "audio")


class Split(Sequence[Utterance]):
    """The utterances of one split. Only indexing and `audio` read the disk.

    Attributes:
        speakers: The speakers' names, sorted.
        speaker_index: For each utterance, its speaker's position in `speakers`.
        samples: For each utterance, the length of its audio.
        text_lengths: For each utterance, the characters in its text.
        facts: By name, such as "gender": a value or None for each of `speakers`.
    """

    def __init__(
        self, index: Index, shards: Sequence[Shard], name: str = "", language: str = "en"
    ) -> None:
        self._name, self.language = name, language
        self._ids, self.facts = index.ids, index.facts
        self.speakers = index.speakers
        self.speaker_index = index.speaker_index
        self.samples = index.samples
        self.text_lengths = index.text_lengths
        self._texts, self._transcripts = index.texts, index.transcripts
        self._text_ends = np.cumsum(index.text_lengths)
        self._shards = shards
        self._shard_starts = np.cumsum(index.shard_lengths) - index.shard_lengths

    def __len__(self) -> int:
        return len(self.samples)

    @overload
    def __getitem__(self, i: SupportsIndex) -> Utterance: ...
    @overload
    def __getitem__(self, i: slice) -> list[Utterance]: ...
    def __getitem__(self, i: SupportsIndex | slice) -> Utterance | list[Utterance]:
        if isinstance(i, slice):
            return [self[j] for j in range(len(self))[i]]
        i = self._position(i)
        speaker = self.speakers[self.speaker_index[i]]
        return Utterance(speaker, self.text(i), self._waveform(i), self.id(i), self.transcript(i))

    def id(self, i: SupportsIndex) -> str:
        """The corpus's own name for utterance `i`. Format 1 has only places, as in "train/17"."""
        return self._ids[i] if self._ids else f"{self._name}/{self._position(i)}"

    def text(self, i: SupportsIndex) -> str:
        """The normalised transcript of utterance `i`."""
        i = self._position(i)
        end = self._text_ends[i]
        return self._texts[end - self.text_lengths[i] : end]

    def transcript(self, i: SupportsIndex) -> str:
        """Utterance `i` as its source wrote it. A corpus of format 1 or 2 has only `text`."""
        return self._transcripts[i] if self._transcripts else self.text(i)

    def audio(self, indices: Iterable[SupportsIndex]) -> list[Waveform]:
        """The waveforms of these utterances, in the order given. Any thread may call it."""
        return [self._waveform(self._position(i)) for i in indices]

    def digest(self, i: int) -> int:
        """Tells recording `i` from others by its samples."""
        return recording_digest(self._flac(i), int(self.samples[i]))

    def _position(self, i: SupportsIndex) -> int:
        """Counts a negative index from the end, and raises IndexError as a list would."""
        return range(len(self))[i]

    def _waveform(self, i: int) -> Waveform:
        return decode_flac(self._flac(i))

    def _flac(self, i: int) -> bytes:
        shard = int(self._shard_starts.searchsorted(i, side="right")) - 1
        return self._shards[shard].flac(i - int(self._shard_starts[shard]))


def read_report(folder: str | Path) -> dict[str, Any]:
    """The contents of a prepared folder's `report.json`."""
    folder = local_path(folder)
    if not folder.is_dir():
        raise CorpusError(
            f"There is no folder {folder}. Make it with `fl-jax prepare KIND --out {folder}`."
        )
    try:
        report = json.loads(layout.report_path(folder).read_bytes())
        is_newer = report["format_version"] > layout.FORMAT_VERSION
    except (FileNotFoundError, ValueError, KeyError, TypeError) as error:
        raise CorpusError(
            f"{folder} is not a prepared corpus: its report.json is missing or unreadable.\n"
            "Give the folder that `fl-jax prepare KIND --source PATH --out DIR` wrote."
        ) from error
    if is_newer:
        raise CorpusError(
            f"{folder} has format {report['format_version']}, and this fl-jax reads up to "
            f"{layout.FORMAT_VERSION}. Upgrade fl-jax, or prepare the corpus again."
        )
    return upgrade.report(report)


def load_corpus(folder: str | Path, split: str) -> Split:
    """Opens a split of a prepared folder as a sequence of utterances, reading no audio yet."""
    report = read_report(folder)
    names = report["splits"]
    if split not in names:
        raise CorpusError(f"{folder} has no split {split!r}. Choose from: {', '.join(names)}.")
    root = local_path(folder).resolve()  # shards open later, perhaps from another directory
    path = layout.index_path(root, split)
    try:
        index = Index.load(path)
    except (FileNotFoundError, EOFError, ValueError, zipfile.BadZipFile, zlib.error) as error:
        raise CorpusError(f"{path} {_DAMAGED}") from error
    paths = layout.shard_paths(root, split, len(index.shard_lengths))
    return Split(index, [Shard(path) for path in paths], split, report["language"])
