"""Random access to the stored FLAC, without the cost of importing tensorflow-datasets."""

import threading
from pathlib import Path
from typing import Any

from google.protobuf import descriptor_pb2, message_factory, text_format

from fl_jax.data_prep.errors import CorpusError, require_utf8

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


class Shard:
    """One ArrayRecord file. It opens at the first read, and any thread may read it."""

    def __init__(self, path: Path) -> None:
        require_utf8(path)
        self._path = path
        self._reader: Any = None
        self._lock = threading.Lock()

    def flac(self, position: int) -> bytes:
        entries = _Example.FromString(self._record(position)).features.entries
        return next(entry.feature.bytes_list.value for entry in entries if entry.name == "audio")

    def _record(self, position: int) -> bytes:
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
                return self._reader.read([position])[0]
        except (RuntimeError, IndexError) as error:
            if self._path.exists():
                self._path.open("rb").close()  # If the system refuses it, that is the cause.
            raise CorpusError(
                f"{self._path} is missing or damaged. Copy or prepare the corpus again."
            ) from error
