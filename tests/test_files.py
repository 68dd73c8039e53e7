import os
import stat

import pytest

from omegabuffer.files import open_atomic, write_text


@pytest.mark.parametrize("failure", [ValueError, KeyboardInterrupt])
def test_failed_write_keeps_previous_file_and_leaves_no_temporary_file(tmp_path, failure):
    write_text(tmp_path / "a", "earlier")
    with pytest.raises(failure), open_atomic(tmp_path / "a") as file:
        file.write(b"half")
        raise failure
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"a": "earlier"}


def test_permissions_are_preserved_and_new_file_follows_umask(tmp_path):
    (tmp_path / "private").touch(0o600)
    (tmp_path / "usual").touch()
    for name in ("private", "new"):
        write_text(tmp_path / name, "ω")
    assert stat.S_IMODE((tmp_path / "private").stat().st_mode) == 0o600
    assert (tmp_path / "new").stat().st_mode == (tmp_path / "usual").stat().st_mode


def test_symlink_target_is_unchanged(tmp_path):
    (tmp_path / "real").write_text("kept")
    (tmp_path / "link").symlink_to("real")
    write_text(tmp_path / "link", "text")
    assert [(tmp_path / name).read_text() for name in ("real", "link")] == ["kept", "text"]


def test_concurrent_writers_do_not_interleave(tmp_path):
    with open_atomic(tmp_path / "a") as first, open_atomic(tmp_path / "a") as second:
        first.write(b"first")
        second.write(b"the second")
    assert (tmp_path / "a").read_text() == "first"


def test_pipe_is_written_in_place(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    reader = os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK)
    write_text(tmp_path / "pipe", "text")
    assert os.read(reader, 10) == b"text"
    os.close(reader)


def test_error_names_target_path(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"missing/a\.csv"):
        write_text(tmp_path / "missing/a.csv", "")
