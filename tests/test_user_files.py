"""A run loses nothing that the user put beside its output, and shows nothing that was private."""

import json
import os
import shutil
import stat
from pathlib import Path

import onnx
import pytest

from tests.explain.conftest import cli
from tests.helpers import assert_same, draw, run
from tests.test_files import weighty
from tests.test_interruptions import contents
from tests.test_library import gate

__all__ = ["cli"]

FOLDER = "optimize export -o out --target onnx --no-verify"
WEIGHTS = "optimize export/head.onnx -o m.onnx --target onnx --no-verify"
KERNELS = "optimize export/gate.onnx -o m.onnx --target cpu --no-verify"


@pytest.fixture(autouse=True)
def export(cli):
    earlier = os.umask(0o022)
    Path("export/words").mkdir(parents=True)
    onnx.save(weighty(), "export/head.onnx")
    onnx.save(gate(), "export/gate.onnx")
    Path("export/labels.txt").write_text("cat")
    Path("export/words/list.txt").write_text("a b")
    yield
    os.umask(earlier)


def mode(path):
    return stat.S_IMODE(Path(path).stat().st_mode)


def refused(cli, command):
    before = contents(Path())
    said = cli(command, 2).stderr
    assert contents(Path()) == before
    return said


def edit_unseen(path):
    """Its size and its time stay as they were."""
    before, data = Path(path).stat(), Path(path).read_bytes()
    Path(path).write_bytes(data[:-1] + b"!")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def without_digests(ledger):
    """As 0.1.0 wrote it."""
    fields = json.loads(Path(ledger).read_text())
    del fields["sha256"]
    Path(ledger).write_text(json.dumps(fields))


def write_later(path, text):
    Path(path).write_text(text)
    os.utime(path, (Path(path).stat().st_mtime + 5,) * 2)


@pytest.mark.parametrize("name", ["labels.txt", "words/list.txt", "head.onnx"])
@pytest.mark.parametrize("is_still_exported", [True, False])
def test_an_edit_in_the_output_folder_stops_the_next_run(cli, name, is_still_exported):
    cli(FOLDER)
    edit_unseen(f"out/{name}")
    if not is_still_exported:
        Path("export", name).unlink()
    assert f"out/{name} was changed" in refused(cli, FOLDER)
    Path("out", name).unlink()
    cli(FOLDER)


def test_a_copy_follows_its_original_wherever_the_output_has_been(cli):
    cli(FOLDER)
    shutil.copytree(Path("out").rename("moved"), "out", copy_function=shutil.copyfile)
    Path("export/labels.txt").write_text("dog")
    cli(FOLDER)
    assert Path("out/labels.txt").read_text() == "dog"


def test_links_and_empty_folders_in_the_output_are_the_users(cli):
    cli(FOLDER)
    Path("out/logs/today").mkdir(parents=True)
    cli(FOLDER)
    assert Path("out/logs/today").is_dir()
    Path("out/words").symlink_to(Path("out/words").rename("elsewhere").absolute())
    assert "out/words is in the way" in refused(cli, FOLDER)


def test_a_folder_without_digests_is_replaced(cli):
    cli(FOLDER)
    without_digests("out/graphopt.json")
    write_later("export/labels.txt", "dog")
    write_later("out/words/list.txt", "a b")
    cli(FOLDER)
    assert Path("out/labels.txt").read_text() == "dog"


@pytest.mark.parametrize(
    ("name", "edit"),
    [("labels.txt", edit_unseen), ("head.onnx", lambda path: write_later(path, "mine"))],
)
def test_an_edit_in_a_folder_without_digests_is_seen(cli, name, edit):
    cli(FOLDER)
    without_digests("out/graphopt.json")
    edit(f"out/{name}")
    assert f"out/{name} was changed" in refused(cli, FOLDER)


@pytest.mark.parametrize("has_digests", [True, False])
def test_the_folder_of_sources_is_replaced_only_as_it_was_written(cli, has_digests):
    cli(KERNELS)
    if not has_digests:
        without_digests("m.kernels/manifest.json")
    Path("m.kernels/notes.txt").write_text("mine")
    assert "notes.txt is in the way" in refused(cli, KERNELS)
    Path("m.kernels/notes.txt").unlink()
    write_later(source := min(Path("m.kernels").glob("*.cc")), "// tuned")
    assert f"{source} was changed" in refused(cli, WEIGHTS)
    source.unlink()
    cli(KERNELS)


def test_another_programs_manifest_is_not_taken_for_ours(cli):
    Path("m.kernels").mkdir()
    Path("m.kernels/manifest.json").write_text('{"name": "mine"}')
    assert "m.kernels is in the way" in refused(cli, WEIGHTS)


def test_a_library_that_took_the_place_of_ours_is_neither_replaced_nor_removed(cli):
    cli(KERNELS)
    Path("m.so").write_text("mine")
    assert "m.so is in the way" in refused(cli, KERNELS)
    cli(WEIGHTS)
    assert Path("m.so").read_text() == "mine"


@pytest.mark.parametrize("command", [WEIGHTS, "extract export/head.onnx -o m.onnx --to t"])
def test_only_weights_that_graphopt_wrote_are_replaced(cli, command):
    command += " --external-data"
    Path("m.onnx.data").write_text("mine")
    assert "m.onnx.data is in the way" in refused(cli, command)
    Path("m.onnx.data").unlink()
    onnx.save(weighty(), "m.onnx", save_as_external_data=True, location="m.onnx.data")
    Path("m.onnx.data").write_bytes(Path("m.onnx.data").read_bytes()[::-1])
    assert "m.onnx.data is in the way" in refused(cli, command)
    Path("m.onnx.data").unlink()
    cli("extract export/head.onnx -o m.onnx --from t --external-data")
    Path("m.onnx").rename("kept.onnx")
    assert "m.onnx.data is in the way" in refused(cli, command)
    Path("kept.onnx").rename("m.onnx")
    cli(command)
    Path("m.onnx.data").write_text("mine again")
    assert "m.onnx.data is in the way" in refused(cli, command)


def test_our_own_weights_are_never_in_the_way(cli):
    cli("extract export/head.onnx -o m.onnx --from t --external-data")
    cli(WEIGHTS)
    assert not Path("m.onnx.data").exists()
    for _ in range(2):
        Path("m.onnx").unlink()
        cli(f"{WEIGHTS} --external-data")
    assert_same(run(Path("m.onnx"), draw(weighty())), run(weighty(), draw(weighty())))


def test_a_folder_keeps_its_modes(cli):
    modes = {"labels.txt": 0o755, "words/list.txt": 0o400, "words": 0o700, "head.onnx": 0o640}
    for name, bits in modes.items():
        Path("export", name).chmod(bits)
    for _ in range(2):
        cli(f"{FOLDER} --external-data")
        assert {name: mode(f"out/{name}") for name in modes} == modes
        assert (mode("out/head.onnx.data"), mode("out/gate.onnx")) == (0o640, 0o644)


def test_all_that_is_made_of_a_private_model_is_private(cli):
    Path("export/gate.onnx").chmod(0o600)
    cli(KERNELS)
    assert [mode(f"m.{suffix}") for suffix in ("onnx", "so", "kernels")] == [0o600, 0o700, 0o700]


def test_an_output_that_was_made_private_stays_so(cli):
    commands = (FOLDER, WEIGHTS, "diff m.snapshot m.onnx --update")
    modes = {"out": 0o700, "out/labels.txt": 0o600, "m.onnx": 0o600, "m.snapshot": 0o640}
    for command in commands:
        cli(command)
    for name, bits in modes.items():
        Path(name).chmod(bits)
    for command in commands:
        cli(command)
    assert {name: mode(name) for name in modes} == modes
