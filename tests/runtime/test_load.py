"""Loading a build folder, whole or damaged."""

import ctypes
import math
import shutil
import subprocess
import sys
import zlib

import numpy as np
import pytest

from ingot.artifacts.file import layout
from ingot.artifacts.file.conventions import conventions_from_json, conventions_to_json
from ingot.artifacts.folder.build import build_folder
from ingot.artifacts.folder.runtime_contents import CONTENTS, RuntimeContents
from ingot.errors import FormatError, IngotError
from ingot.ir.convention import Convention, Fields, Fixed, Leaf, Sequence
from ingot.ir.dtypes import DType
from ingot.runtime import load, shared_library
from tests.runtime import sample
from tests.runtime.sample import rows

TABLE = layout.PREAMBLE.size + layout.EXTENT.size
TABLE_END = TABLE + 8 * layout.SECTION.size


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    out = tmp_path_factory.mktemp("build")
    build_folder(sample.artifact(state=True), sample.CONVENTIONS, out)
    return out


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "moved to é")


def sections(content):
    records = layout.SECTION.iter_unpack(content[TABLE:TABLE_END])
    return [layout.SectionRecord(*record) for record in records]


def test_a_moved_folder_runs_without_torch_or_a_compiler(folder):
    script = (
        "import sys, numpy; from ingot.runtime import load; model = load(sys.argv[1]);"
        "print(model(numpy.ones((1, 4), 'f4')), model['halves'](), 'torch' in sys.modules)"
    )
    command = [sys.executable, "-c", script, folder]
    done = subprocess.run(command, capture_output=True, text=True, env={"PATH": ""})
    assert (done.stderr, done.stdout) == ("", "[[2. 3. 4. 5.]] [ 1.5 -2. ] False\n")


def test_loading_a_folder_does_not_import_what_is_slow_or_large(folder):
    script = "import sys, ingot; ingot.load(sys.argv[1])['halves'](); print(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-c", script, folder], text=True).split()
    assert "ingot.runtime.model" in imported
    assert not {"hashlib", "ingot.ir.graph", "ingot.backends.bytecode.encoding"} & {*imported}


def test_python_asks_only_what_a_library_of_the_first_release_has():
    """Folders that are already built cannot change, so nor can this test."""
    assert set(shared_library._PROTOTYPES) <= {
        *("open", "open_memory", "close", "find_entry", "entry", "input", "output", "has_state"),
        *("session_create", "session_destroy", "reset", "state_size", "save_state"),
        *("restore_state", "seed", "output_shapes", "run", "workspace_size", "reserve"),
        *("set_workspace", "set_parallel_for", "default_threads", "pool_create", "pool_run"),
        "pool_destroy",
    }
    assert [shared_library.Status(number).name for number in range(8)] == [
        *("OK", "USAGE", "INPUT", "RUN", "STATE", "FILE", "MEMORY", "CPU")
    ]
    assert [DType(number).name for number in range(13)] == [
        *("bool", "uint8", "int8", "uint16", "int16", "uint32", "int32", "uint64", "int64"),
        *("float16", "bfloat16", "float32", "float64"),
    ]
    structures = (shared_library.Tensor, shared_library._Entry, shared_library._Port)
    assert [*map(ctypes.sizeof, structures), shared_library.MESSAGE_BYTES] == [144, 16, 24, 512]


def test_a_runtime_of_the_first_release_is_still_understood(tmp_path):
    (tmp_path / "contents.json").write_text(
        '{"name": "r", "offers": ["map"], "version": 1,'
        ' "most_state_bytes": 2, "most_plan_bytes": 3}'
    )
    assert RuntimeContents.read(tmp_path) == RuntimeContents("r", frozenset({"map"}), 1, 2, 3)


def test_every_byte_that_matters_is_checked(folder):
    path = folder / "model.ingot"
    content = path.read_bytes()
    used = [at for s in sections(content) for at in range(s.offset, s.offset + s.size)]
    for at in (*range(TABLE_END), *used):
        path.write_bytes(content[:at] + bytes([content[at] ^ 1 << at % 8]) + content[at + 1 :])
        with pytest.raises(FormatError):
            load(folder)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda content: b"", "is not an Ingot file"),
        (lambda content: b"PK" + content, "is not an Ingot file"),
        (lambda content: content[:-1], "cut short"),
        (lambda content: content + b"\0", "too long"),
        (lambda content: content[:-1] + b"\xff", "the weights do not match their checksum"),
        (lambda content: content[:8] + b"\x07" + content[9:], "format version 7, but .* version 2"),
    ],
)
def test_damage_is_named(folder, change, message):
    path = folder / "model.ingot"
    path.write_bytes(change(path.read_bytes()))
    with pytest.raises(FormatError, match=rf"model\.ingot .*{message}"):
        load(folder)


@pytest.mark.parametrize(
    ("index", "change", "message"),
    [
        (-1, {"offset": 2**64 - 64}, "section table is wrong"),
        (-1, {"size": 2**64 - 1}, "section table is wrong"),
        (-1, {"offset": 0}, "section table is wrong"),
        (-1, {"size": 0, "checksum": 0}, "wrong size"),
        (1, {"tag": b"HASH"}, "section table is wrong"),
        (1, {"tag": b"NEXT", "flags": 1}, "needs support for section 'NEXT'"),
        (1, {"tag": b"NEXT"}, "a section is missing"),
        (4, {"tag": b"NEXT", "flags": 0}, "a section is missing"),
    ],
)
def test_a_wrong_table_is_refused_although_its_checksum_holds(folder, index, change, message):
    content = (folder / "model.ingot").read_bytes()
    records = sections(content)
    records[index] = records[index]._replace(**change)
    table = content[16:TABLE] + b"".join(layout.SECTION.pack(*record) for record in records)
    preamble = layout.PREAMBLE.pack(layout.MAGIC, 1, zlib.crc32(table))
    (folder / "model.ingot").write_bytes(preamble + table + content[TABLE_END:])
    with pytest.raises(FormatError, match=message):
        load(folder)


def test_weights_must_be_for_the_same_plan(folder, tmp_path):
    retrained = sample.artifact(state=True, weight=np.float32([5, 5, 5, 5]))
    build_folder(retrained, sample.CONVENTIONS, tmp_path / "new")
    shutil.copy(tmp_path / "new" / "model.ingot", folder)
    assert load(folder)(rows(1)).tolist() == [[1, 6, 11, 16]]

    build_folder(sample.artifact(state=True, bias=2), sample.CONVENTIONS, tmp_path / "new")
    shutil.copy(tmp_path / "new" / "model.ingot", folder)
    with pytest.raises(FormatError, match="made for another model"):
        load(folder)


def test_a_rebuilt_folder_loads_anew_while_the_old_model_lives(folder):
    old = load(folder)
    build_folder(sample.artifact(bias=2, weight=np.float32([0] * 4)), sample.CONVENTIONS, folder)
    assert load(folder)(rows(1)).tolist() == [[2, 2, 2, 2]]
    assert old(rows(1)).tolist() == [[1, 3, 7, 13]]


@pytest.mark.parametrize("file", ["model.ingot", "libmodel.so"])
def test_a_missing_file_is_named(folder, file):
    (folder / file).unlink()
    with pytest.raises(FormatError, match=f"{file} is missing"):
        load(folder)


@pytest.mark.parametrize("length", [0, 30, 5000])
def test_a_truncated_library(folder, length):
    path = folder / "libmodel.so"
    path.write_bytes(path.read_bytes()[:length])
    with pytest.raises(FormatError, match=r"libmodel\.so"):
        load(folder)


def test_paths_that_are_no_build(folder):
    for path, message in [
        (folder / "absent", "No such file"),
        (folder / "src", "not a build folder"),
        (folder / "model.ingot", "load the folder"),
    ]:
        with pytest.raises(FormatError, match=message):
            load(path)
    with pytest.raises(IngotError, match="is not a runtime folder"):
        load(folder, runtime=folder)


def test_the_users_own_files_do_not_hide_a_library(folder):
    (folder / "plugin.wasm").touch()
    (folder / CONTENTS).write_text("[" * 100_000)
    assert load(folder)(rows(1)).tolist() == [[1, 3, 7, 13]]
    with pytest.raises(FormatError, match="does not describe a runtime"):
        load(folder / "model.ingot", runtime=folder)

    # To the loader a runtime is a library with this file beside it.
    (folder / CONTENTS).write_text(RuntimeContents("model", frozenset()).text())
    assert load(folder / "model.ingot", runtime=folder)(rows(1)).tolist() == [[1, 3, 7, 13]]
    (folder / "libmodel.so").unlink()
    with pytest.raises(FormatError, match="built for another machine"):
        load(folder / "model.ingot", runtime=folder)


def test_a_key_that_no_dict_can_have_is_malformed():
    text = b'{"f": {"parameters": [], "positional": 0, "result": ["dict", [[[], ["tensor"]]]]}}'
    with pytest.raises(ValueError, match="malformed"):
        conventions_from_json(text)


def test_conventions_survive_json():
    values = (None, True, 1, 1.0, -0.0, math.inf, math.nan, 2**70, 'a"é')
    fields = Fields(((0, Leaf()), ("0", Fields((("a", Leaf(scalar=True)),), is_tuple=True))))
    parameters = (("x", Sequence(tuple(map(Fixed, values)), is_list=True)), ("y", fields))
    conventions = {"é": Convention(parameters, 1, Sequence(()))}
    decoded = conventions_from_json(conventions_to_json(conventions))
    assert repr(decoded) == repr(conventions)
