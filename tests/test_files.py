import os

import pytest

from medvcd_sdk.files import make_private_folder, replace_file


@pytest.mark.parametrize(
    ("umask", "folder_mode", "file_mode"),
    [(0o022, 0o750, 0o640), (0o002, 0o770, 0o660), (0o077, 0o700, 0o600)],
)
def test_others_are_shut_out_and_the_umask_decides_for_the_group(
    tmp_path, umask, folder_mode, file_mode
):
    before = os.umask(umask)
    try:
        make_private_folder(tmp_path / "run")
        replace_file(tmp_path / "run" / "page", b"new")
    finally:
        os.umask(before)
    assert (tmp_path / "run").stat().st_mode & 0o777 == folder_mode
    assert (tmp_path / "run" / "page").stat().st_mode & 0o777 == file_mode


def test_a_failed_write_leaves_the_earlier_file_and_no_draft(tmp_path, monkeypatch):
    def full(_):
        raise OSError("No space left on device")

    (tmp_path / "page").write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        replace_file(tmp_path / "page", b"new")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]


def test_replacing_keeps_a_link_and_never_opens_a_file_further(tmp_path):
    (tmp_path / "page").touch(0o604)
    (tmp_path / "link").symlink_to("page")
    replace_file(tmp_path / "link", b"new")
    assert (tmp_path / "link").is_symlink()
    assert (tmp_path / "page").read_bytes() == b"new"
    assert (tmp_path / "page").stat().st_mode & 0o777 == 0o600
