import io
import shutil
import tarfile
import zipfile
from pathlib import Path

import pytest

from fl_jax.data_prep.errors import CorpusError
from fl_jax.data_prep.prepare import prepare
from fl_jax.data_prep.sources import unpack


@pytest.fixture
def words(tmp_path_factory, write_wav):
    folder = tmp_path_factory.mktemp("words")
    write_wav(folder / "mini/yes/ann_nohash_0.wav", 16000)
    write_wav(folder / "__MACOSX/mini/yes/._ann_nohash_0.wav")
    return folder


@pytest.mark.parametrize("form", ["zip", "tar", "gztar", "bztar", "xztar"])
def test_an_archive_gives_what_its_folder_gives(words, tmp_path, prepared, form):
    archive = Path(shutil.make_archive(tmp_path / "words", form, words))
    report = prepare("speech_commands", tmp_path / "out", source=archive)
    assert report == prepared("speech_commands", words / "mini")[1]
    assert set(tmp_path.iterdir()) == {archive, tmp_path / "out"}


@pytest.mark.parametrize("form", ["zip", "gztar", "bztar", "xztar"])
@pytest.mark.parametrize("damage", ["cut", "altered"])
def test_a_damaged_archive_is_refused(words, tmp_path, form, damage):
    archive = Path(shutil.make_archive(tmp_path / "words", form, words))
    data = archive.read_bytes()
    rest = b"" if damage == "cut" else bytes(9) + data[20009:]
    archive.write_bytes(data[:20000] + rest)
    with pytest.raises(CorpusError, match=r"^Cannot unpack [^\n]*$"):
        prepare("speech_commands", tmp_path / "out", source=archive)
    assert list(tmp_path.iterdir()) == [archive]


@pytest.mark.parametrize(
    ("name", "kind"), [("../outside", tarfile.REGTYPE), ("link", tarfile.SYMTYPE)]
)
def test_a_tar_cannot_reach_outside(tmp_path, name, kind):
    member = tarfile.TarInfo(name)
    member.type, member.linkname = kind, ".."
    with tarfile.open(tmp_path / "a.tar", "w") as tar:
        tar.addfile(member, io.BytesIO())
    with pytest.raises(CorpusError, match="unsafe"):
        unpack(tmp_path / "a.tar", tmp_path / "in", lambda *_: None)
    assert {path.name for path in tmp_path.rglob("*")} == {"a.tar", "in"}


def test_a_zip_cannot_reach_outside(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("../outside", "")
    unpack(tmp_path / "a.zip", tmp_path / "in", lambda *_: None)
    assert not (tmp_path / "outside").exists()
