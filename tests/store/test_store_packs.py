"""Packs of the cache."""

import json
import zipfile
from pathlib import Path

import pytest
import torch

import magneto
from magneto._store import contents, folder, upkeep
from support import run_python

FORMAT_1 = Path(__file__).with_name("format_1.pack")
RELEASED = Path(__file__).with_name("release_0_1_0.pack")  # never made again


@pytest.fixture(autouse=True)
def use_cache(tmp_path, monkeypatch):
    def use(name):
        monkeypatch.setenv("MAGNETO_CACHE_DIR", str(tmp_path / name))

    use("first")
    return use


@pytest.fixture
def pack(tmp_path, use_cache):
    folder.write("kernels", "key", b"code" * 100)
    folder.write("sample", "key", b"data")
    assert magneto.pack_cache(tmp_path / "cache.pack") == 2
    use_cache("second")
    return tmp_path / "cache.pack"


def rewrite(pack, edit):
    with zipfile.ZipFile(pack) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    manifest = json.loads(members.pop("manifest.json"))
    edit(manifest, members)
    with zipfile.ZipFile(pack, "w") as archive:
        for name, data in (members | {"manifest.json": json.dumps(manifest)}).items():
            archive.writestr(name, data)


def test_another_checkout_with_an_empty_cache_does_not_record(tmp_path):
    source = """
        import os, sys, torch, magneto

        pack = os.environ["PACK"]
        is_loading = os.path.exists(pack)
        if is_loading:
            magneto.load_cache(pack)
        files = []

        def backend(gm, examples):
            files.extend(node.meta.get("stack_trace", "") for node in gm.graph.nodes)
            return gm.forward

        x = torch.ones(3)
        assert torch.equal(magneto.compile(lambda x: x.sin(), backend=backend)(x), x.sin())
        assert any(__file__ in each for each in files)
        is_loading or magneto.pack_cache(pack)
        print(magneto.stats().recordings, magneto.stats().graph_runs)
    """
    for machine, counts in [("one", "1 0\n"), ("other", "0 1\n")]:
        (home := tmp_path / machine).mkdir()
        done = run_python(source, home, PACK=str(tmp_path / "a.pack"), MAGNETO_CACHE_DIR=str(home))
        assert done.stdout == counts, done.stderr


def test_every_kind_of_entry_is_carried(pack):
    assert magneto.load_cache(str(pack)) == 2
    assert (folder.read("kernels", "key"), folder.read("sample", "key")) == (b"code" * 100, b"data")


def test_loading_adds_to_the_traces_that_are_there(tmp_path, use_cache):
    compiled = magneto.compile(lambda x: x + 1, backend="eager", dynamic=False)
    compiled(torch.ones(2))
    magneto.pack_cache(tmp_path / "a.pack")
    use_cache("second")
    compiled(torch.ones(3))
    magneto.wait()
    magneto.reset()
    magneto.load_cache(tmp_path / "a.pack")
    compiled(torch.ones(2)), compiled(torch.ones(3))
    assert (magneto.stats().recordings, magneto.stats().graph_runs) == (0, 2)


def test_format_1_can_be_opened():
    with pytest.warns(magneto.MagnetoWarning, match="made by Magneto 0.0.1"):
        assert magneto.load_cache(FORMAT_1) == 2
    assert (folder.read("kernels", "a key"), folder.read("traces", "a key")) == (b"code", b"steps")


def members_of(pack):
    with zipfile.ZipFile(pack) as archive:
        return {name: archive.read(name) for name in archive.namelist() if name != "manifest.json"}


def cached():
    return {item.path.name: folder.read_entry(item.path) for item in upkeep.items()}


def test_a_real_pack_of_an_earlier_release_is_loaded_whole_and_ignored(tmp_path):
    members = members_of(RELEASED)
    assert {name.partition("-")[0] for name in members} == {"index", "traces"}
    for _ in range(2):  # the second time, each index meets its like
        with pytest.warns(magneto.MagnetoWarning, match="only that release uses them"):
            assert magneto.load_cache(RELEASED) == len(members)
        assert cached() == members
    magneto.pack_cache(tmp_path / "again.pack")
    assert members_of(tmp_path / "again.pack") == members

    [function] = contents.functions(upkeep.items())
    assert (function.title, len(function.traces)) == ("model.py:wave", 2)
    source = "def wave(x):\n    return x.sin() + 1\n"  # what the pack was made from
    exec(compile(source, "model.py", "exec"), names := {"__name__": "model"})
    compiled, x = magneto.compile(names["wave"], backend="eager"), torch.ones(2)
    assert torch.equal(compiled(x), x.sin() + 1) and magneto.stats().recordings == 1


@pytest.mark.parametrize("data", [b"\x80 no JSON", b'{"format": 2, "rows": 0}', b"[]"])
def test_an_index_of_another_format_is_carried_as_it_is(tmp_path, data):
    folder.write("index", "key", data)
    magneto.pack_cache(tmp_path / "a.pack")
    assert magneto.load_cache(tmp_path / "a.pack") == 1
    assert folder.read("index", "key") == data and contents.functions(upkeep.items()) == []


@pytest.mark.parametrize(
    "edit, message",
    [
        (lambda manifest, _: manifest.update(format=2, entries=None), "format 2.*Upgrade"),
        (lambda manifest, _: manifest["environment"].update(torch="9"), "machine.*torch: 9 there"),
        (lambda manifest, _: manifest["environment"].update(hardware="z"), "hardware: z there"),
        (lambda manifest, _: manifest.update(gpus=["Z 1.0"]), "GPU: Z 1.0 there"),
        (lambda manifest, _: manifest.pop("entries"), "damaged"),
        (lambda manifest, _: manifest.update(format="1"), "damaged"),
        (lambda _, members: members.popitem(), "damaged"),
        (lambda _, members: members.update({max(members): b"other"}), "damaged.*checksum"),
        (lambda manifest, _: manifest["entries"].update({"../x": ""}), "not the name of an entry"),
    ],
)
def test_an_unfit_pack_is_refused_whole(pack, edit, message):
    rewrite(pack, edit)
    with pytest.raises(ValueError, match=message):
        magneto.load_cache(pack)
    assert upkeep.items() == []


def test_no_damage_to_the_file_gets_in(pack):
    whole = pack.read_bytes()
    cuts = [whole[:length] for length in range(0, len(whole), 50)]
    flips = [whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :] for at in range(len(whole))]
    for damaged in cuts + flips:
        pack.write_bytes(damaged)
        try:
            magneto.load_cache(pack)
        except ValueError as error:
            assert "is damaged" in str(error) and upkeep.items() == []
        else:  # a byte that means nothing, such as one of a date
            assert folder.read("kernels", "key") == b"code" * 100
            upkeep.clear()


def test_bad_places_are_named(pack, tmp_path, monkeypatch):
    with pytest.raises(FileNotFoundError, match="absent.pack"):
        magneto.load_cache(tmp_path / "absent.pack")
    with pytest.raises(FileNotFoundError, match="Cannot write the pack.*absent"):
        magneto.pack_cache(tmp_path / "absent" / "a.pack")
    with pytest.raises(ValueError, match="is a folder"):
        magneto.pack_cache(tmp_path)
    with pytest.raises(TypeError, match="path of a file"):
        magneto.load_cache(3)
    monkeypatch.setenv("MAGNETO_CACHE_MB", "0.0001")
    with pytest.raises(ValueError, match="MAGNETO_CACHE_MB"):
        magneto.load_cache(pack)
    monkeypatch.setenv("MAGNETO_CACHE", "0")
    with pytest.raises(RuntimeError, match="switched off"):
        magneto.pack_cache(pack)
