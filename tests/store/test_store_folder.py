"""The cache folder: privacy, damage, the size cap and failing disks."""

import errno
import os
import stat
import subprocess
import sys
import warnings

import pytest

import magneto
from magneto import _errors
from magneto._store import environment, folder, location, upkeep


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("MAGNETO_CACHE_DIR", str(tmp_path / "made" / "cache"))
    _errors.forget_warnings()
    return tmp_path / "made" / "cache"


def test_entries_round_trip_and_are_private(cache):
    assert folder.read("sample", "key") is None and not cache.exists()
    assert folder.write("sample", "key", b"data")
    assert folder.read("sample", "key") == b"data"
    assert folder.read("sample", "other") is None and folder.read("other", "key") is None
    assert {stat.S_IMODE(p.stat().st_mode) for p in (cache, *cache.rglob("*"))} == {0o700, 0o600}


@pytest.mark.skipif(sys.platform != "linux", reason="other systems have other cache folders")
def test_default_is_the_users_cache_folder(tmp_path, monkeypatch):
    monkeypatch.delenv("MAGNETO_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    assert location.chosen_folder() == tmp_path / "xdg" / "magneto"
    monkeypatch.delenv("XDG_CACHE_HOME")
    monkeypatch.setenv("HOME", str(tmp_path))
    assert location.chosen_folder() == tmp_path / ".cache" / "magneto"


def test_it_can_be_switched_off(cache, monkeypatch):
    monkeypatch.setenv("MAGNETO_CACHE", "0")
    assert not folder.write("sample", "key", b"data")
    assert folder.unpacked("sample", "key", {"a": b""}) is None and not cache.exists()


@pytest.mark.parametrize("damage", [lambda b: b[:-1], lambda b: b"", lambda b: b[:-1] + b"?"])
def test_a_damaged_entry_is_missing(damage):
    folder.write("sample", "key", b"data")
    [item] = upkeep.items()
    item.path.write_bytes(damage(item.path.read_bytes()))
    assert folder.read("sample", "key") is None


@pytest.mark.parametrize("problem", ["others", "group", "owner"])
def test_an_exposed_folder_is_refused_once(cache, monkeypatch, problem):
    folder.write("sample", "key", b"data")
    if problem == "owner":
        monkeypatch.setattr(os, "geteuid", lambda: cache.stat().st_uid + 1)
    else:
        cache.chmod(0o707 if problem == "others" else 0o770)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert folder.read("sample", "key") is None
        assert not folder.write("sample", "new", b"data")
    [warning] = caught
    assert warning.category is magneto.MagnetoWarning
    assert str(cache) in str(warning.message) and "chmod 700" in str(warning.message)


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_a_failing_disk_keeps_what_was_there(monkeypatch, code):
    def fail(*args):
        raise OSError(code, os.strerror(code))

    folder.write("sample", "key", b"old")
    monkeypatch.setattr(os, "replace", fail)
    with pytest.warns(magneto.MagnetoWarning, match=os.strerror(code)):
        assert not folder.write("sample", "key", b"new")
    assert folder.read("sample", "key") == b"old" and len(upkeep.items()) == 1


def test_the_least_recently_used_go_and_other_files_stay(cache, monkeypatch):
    monkeypatch.setenv("MAGNETO_CACHE_MB", "1")
    for age, key in enumerate("abc"):
        folder.write("sample", key, bytes(300_000))
        os.utime(upkeep.items()[-1].path, (age, age))
    others = [cache / "notes.entry", upkeep.items()[0].path.with_name("notes.entry")]
    for path in others:
        path.write_bytes(bytes(2**21))
    folder.read("sample", "a")
    folder.write("sample", "d", bytes(300_000))
    assert [key for key in "abcd" if folder.read("sample", key)] == ["a", "c", "d"]
    assert not folder.write("sample", "huge", bytes(2**21))
    upkeep.clear()
    assert upkeep.items() == [] and all(path.exists() for path in others)


def test_a_bad_cap_is_named(monkeypatch):
    monkeypatch.setenv("MAGNETO_CACHE_MB", "lots")
    with pytest.warns(magneto.MagnetoWarning, match="'lots'.*number of megabytes"):
        assert folder.write("sample", "key", b"data")


def test_unpacked_files_are_repaired():
    files = {"kernel.so": b"code", "inner/more": b"more"}
    path = folder.unpacked("sample", "key", files)
    (path / "kernel.so").write_bytes(b"co")
    (path / "inner" / "more").unlink()
    assert folder.unpacked("sample", "key", files) == path
    assert {name: (path / name).read_bytes() for name in files} == files
    assert folder.unpacked("sample", "key", {"../outside": b""}) is None


def test_writers_that_race_and_get_killed_leave_whole_entries():
    source = """if True:
        import sys
        from magneto._store import folder
        data = sys.argv[1].encode() * 500_000
        folder.write("sample", "key", data)
        print(flush=True)
        while True:
            folder.write("sample", "key", data)
    """
    command = [sys.executable, "-c", source]
    writers = [subprocess.Popen([*command, str(n)], stdout=subprocess.PIPE) for n in range(8)]
    try:
        assert all(writer.stdout.readline() for writer in writers)
        for writer in writers:
            writer.kill()
            data = folder.read("sample", "key")
            assert data == data[:1] * 500_000
    finally:
        for writer in writers:
            writer.kill()
            writer.communicate()
    for item in upkeep.items():
        os.utime(item.path, (0, 0))
    folder.write("sample", "later", b"")
    assert {item.kind for item in upkeep.items()} == {"sample"}


def test_environment_key_names_its_parts():
    parts = environment.environment_key()
    assert list(parts) == ["python", "torch", "magneto", "hardware"]
    assert parts["magneto"].startswith(magneto.__version__)
