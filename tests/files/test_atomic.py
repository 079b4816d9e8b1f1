import os
import stat
import threading

import pytest

from mentored import MentoredError
from mentored.files import atomic


def test_a_write_keeps_permissions_and_links(tmp_path):
    real, link = tmp_path / "real", tmp_path / "link"
    real.write_text("old")
    real.chmod(0o640)
    link.symlink_to(real)
    atomic.write_text(link, "né\n")
    assert real.read_bytes() == b"n\xc3\xa9\n"
    assert link.is_symlink()
    assert stat.S_IMODE(real.stat().st_mode) == 0o640
    assert sorted(os.listdir(tmp_path)) == ["link", "real"]


def test_a_full_disk_leaves_the_old_file(tmp_path, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    (tmp_path / "file").write_text("old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(MentoredError, match="No space left"):
        atomic.write_text(tmp_path / "file", "new")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_a_pipe_is_written_to_and_not_replaced(tmp_path):
    pipe, received = tmp_path / "pipe", []
    os.mkfifo(pipe)
    reader = threading.Thread(target=lambda: received.append(pipe.read_text()), daemon=True)
    reader.start()
    atomic.write_text(pipe, "hello")
    reader.join(30)
    assert received == ["hello"]
    assert pipe.is_fifo()


@pytest.mark.parametrize(
    ("name", "cause"),
    [("", "folder"), ("new/", "folder"), ("no/file", "no folder"), ("x" * 300, "too long")],
)
def test_a_bad_destination_is_refused_early(tmp_path, name, cause):
    with pytest.raises(MentoredError, match=cause):
        atomic.check_writable(f"{tmp_path}/{name}")
    assert not os.listdir(tmp_path)


def test_folders_are_checked_without_being_made(tmp_path):
    atomic.check_writable_folder(tmp_path / "a" / "b")
    assert not os.listdir(tmp_path)
    atomic.write_text(atomic.make_folder(tmp_path / "a" / "b") / "file", "")
    with pytest.raises(MentoredError, match="not a folder"):
        atomic.check_writable_folder(tmp_path / "a" / "b" / "file" / "c")
