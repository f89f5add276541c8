"""These tests check the files of a store. Every release must open stores/version1 as it is."""

import errno
import json
import pickletools
import random
import shutil
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis.extra import numpy as arrays
from support import marks

import nbpar
from nbpar.system import locks

VERSION_1 = Path(__file__).parent / "stores" / "version1"
PLAIN = {"text": "é", "numbers": [1, 2.5, 3j, None, True], "pair": (b"\0", {7})}


def stored(values, folder):
    return nbpar.map(lambda at: values[at], range(len(values)), to=folder, workers=0, quiet=True)


def test_the_version_1_folder_opens():
    results = nbpar.load(VERSION_1)
    assert (len(results), results.missing, results[0]) == (5, [], PLAIN)
    matrix, fields, scalar, empty = results[1]
    assert (matrix.tolist(), matrix.dtype.str) == ([[0, 3], [1, 4], [2, 5]], ">i2")
    assert (fields["b"].tolist(), fields.dtype.names) == ([[1.0, 1.0]], ("a", "b"))
    assert (type(scalar), scalar, empty.shape) == (np.float32, 1.5, (0, 3))
    assert (results[3], results[4]) == ("recomputed", "after a cut")


@marks.torch
def test_the_tensors_of_the_version_1_folder_open():
    half, flag = nbpar.load(VERSION_1)[2]
    assert (half.tolist(), str(half.dtype), flag.item()) == (
        [[0, 1], [2, 3]],
        "torch.bfloat16",
        True,
    )


def test_the_manual_is_enough_to_read_it_and_no_library_internals_are_named():
    manifest = json.loads((VERSION_1 / "nbpar.json").read_text())
    words, sound = set(), 0
    for index in VERSION_1.glob(f"{manifest['id']}-*.index"):
        data = index.with_suffix(".data").read_bytes()
        for _, offset, size, _, checksum, _ in struct.iter_unpack("<QQQIII", index.read_bytes()):
            if zlib.crc32(record := data[offset : offset + size]) == checksum:
                length, count = struct.unpack_from("<QI", record)
                stream = record[12 + 16 * count :][:length]
                words |= {arg for _, arg, _ in pickletools.genops(stream) if isinstance(arg, str)}
                sound += 1
    assert sound == 6
    assert "nbpar.store.v1" in words
    assert not [word for word in words if word.startswith(("numpy", "torch", "cloudpickle"))]


def test_a_newer_version_and_a_damaged_manifest_are_refused(tmp_path):
    folder = shutil.copytree(VERSION_1, tmp_path / "out")
    text = (folder / "nbpar.json").read_text()
    for old, new, message in [
        ('"version": 1', '"version": 2', "version 2 of the format, from a newer nbpar"),
        ('"count": 5', '"count": 4', "is damaged"),
        ("}", "", "is damaged"),
    ]:
        (folder / "nbpar.json").write_text(text.replace(old, new))
        before = {path: path.read_bytes() for path in folder.iterdir()}
        with pytest.raises(nbpar.NbparError, match=message):
            nbpar.load(folder)
        with pytest.raises(nbpar.NbparError, match=message):
            nbpar.map(abs, [1], to=folder, if_changed="restart", workers=0)
        assert {path: path.read_bytes() for path in folder.iterdir()} == before


@settings(max_examples=40)
@given(
    arrays.arrays(
        arrays.nested_dtypes(max_leaves=3) | arrays.unicode_string_dtypes(),
        arrays.array_shapes(min_dims=0, min_side=0, max_side=3),
    )
)
def test_arrays_of_any_type_and_shape(tmp_path_factory, array):
    values = [array, array.T, array[::2] if array.ndim else array]
    for value, back in zip(values, stored(values, tmp_path_factory.mktemp("out")), strict=True):
        assert (back.dtype, back.shape, back.flags.writeable) == (value.dtype, value.shape, True)
        assert back.tobytes() == value.tobytes()


@marks.torch
def test_tensors_of_any_type_and_shape(tmp_path):
    import torch

    base = torch.arange(60_000.0).reshape(200, 300)
    values = [base, base.T[::3], base[0, 0], base[:0], base > 9, base.half(), (base * 1j).conj()]
    values += [torch.nn.Parameter(base[0]), base[0, :1].expand(4), base[:2].to_sparse()]
    for value, back in zip(values, stored(values, tmp_path), strict=True):
        assert (type(back), back.dtype, back.layout) == (type(value), value.dtype, value.layout)
        assert back.requires_grad == value.requires_grad
        assert torch.equal(back.to_dense(), value.to_dense())


@pytest.mark.filterwarnings("ignore:.*unfinished")
def test_no_damage_to_the_files_gives_a_wrong_result(tmp_path):
    chance = random.Random(1)
    values = [[at, "x" * at, np.arange(at * 9)] for at in range(12)]
    stored(values, tmp_path)
    for _ in range(60):
        file = chance.choice(sorted([*tmp_path.glob("*.data"), *tmp_path.glob("*.index")]))
        data = bytearray(file.read_bytes())
        at = chance.randrange(len(data))
        tail = chance.choice([b"", bytes(len(data) - at), bytes([data[at] ^ 4]) + data[at + 1 :]])
        file.write_bytes(data[:at] + tail)
        results = nbpar.load(tmp_path)
        for at, value in enumerate(values):
            try:
                found = results[at]
            except nbpar.NbparError:
                continue
            assert repr(found) == repr(value)
        assert repr(list(stored(values, tmp_path))) == repr(values)


@pytest.mark.parametrize("code", ["ENOLCK", "ENOTSUP"])
def test_a_file_system_with_no_locks_gets_a_warning_and_new_files(tmp_path, monkeypatch, code):
    def unsupported(*_):
        raise OSError(getattr(errno, code), "No locks available")

    monkeypatch.setattr(errno, "ENOTSUP", 45_000)  # As on macOS, it is not EOPNOTSUPP.
    monkeypatch.setattr(locks, "_set", unsupported)
    for count in (1, 2):
        with pytest.warns(UserWarning, match="has no locks"):
            results = nbpar.map(str, range(count), to=tmp_path, workers=0, if_changed="resume")
    assert (list(results), len(list(tmp_path.glob("*.data")))) == (["0", "1"], 2)


@marks.posix
def test_the_files_are_private(tmp_path):
    stored([1], tmp_path / "out")
    assert {path.stat().st_mode & 0o077 for path in tmp_path.rglob("*")} == {0}
