"""The command replaces its own files atomically, and never a file of the user."""

import os
import signal
from itertools import count
from pathlib import Path

import pytest

from sctopics._cli._output_directory import OutputDirectory

FILE_NAMES = ("first", "second", "only_old")
OLD, NEW = dict.fromkeys(FILE_NAMES, "old"), dict.fromkeys(FILE_NAMES[:2], "new")


def create_output(path, file_names=FILE_NAMES, input_id="a", **options):
    return OutputDirectory(
        path, sample_names=["counts", "run"], input_id=input_id, file_names=file_names, **options
    )


def write_files(path, files, **options):
    output = create_output(path, list(files), **options)
    with output.replace_files() as staging_directory:
        for name, text in files.items():
            (staging_directory / name).write_text(text)
    return output.path


def read_results(path):
    return {name: (path / name).read_text() for name in FILE_NAMES if (path / name).exists()}


def read_tree(root):
    return {path: path.is_file() and path.read_text() for path in root.rglob("*")}


def inject_fault(step, raise_fault, patch):
    """Call `raise_fault` before (even `step`) or after (odd `step`) rename number `step // 2`."""
    steps, rename = count(), Path.rename

    def advance_step():
        if next(steps) == step:
            patch.undo()
            raise_fault()

    def rename_with_fault(source, target):
        advance_step()
        result = rename(source, target)
        advance_step()
        return result

    patch.setattr(Path, "rename", rename_with_fault)


@pytest.fixture(params=["exclusive", "shared", "current"])
def directory(request, tmp_path, monkeypatch):
    """Previous results: alone, beside a user's file, or in the working directory."""
    directory = write_files(tmp_path / "results [1]", OLD)
    if request.param == "shared":
        (directory / "notes").write_text("user")
    monkeypatch.chdir(directory if request.param == "current" else tmp_path)
    return directory


def test_run_replaces_all_previous_results_and_nothing_else(directory, tmp_path):
    expected = read_tree(tmp_path) | {directory / name: "new" for name in NEW}
    write_files(directory, NEW, input_id="b")
    actual = read_tree(tmp_path)
    manifest_path = directory / ".sctopics.json"
    del expected[directory / "only_old"], expected[manifest_path], actual[manifest_path]
    assert actual == expected
    assert Path.cwd().exists()


@pytest.mark.parametrize("has_previous_run", [False, True])
def test_foreign_or_edited_file_is_neither_deleted_nor_overwritten(tmp_path, has_previous_run):
    if has_previous_run:
        write_files(tmp_path, OLD)
    (tmp_path / "only_old").write_text("user")
    write_files(tmp_path, NEW)
    with pytest.raises(ValueError, match="would replace 'only_old'"):
        write_files(tmp_path, OLD)
    assert read_results(tmp_path) == NEW | {"only_old": "user"}


def test_default_path_is_reused_only_for_the_same_input(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    paths = [write_files(None, {"first": name}, input_id=name) for name in "abcba"]
    names = ["counts", "run_counts", "run_counts_2", "run_counts", "counts"]
    assert paths == [Path("sctopics_results", name) for name in names]
    assert [read_results(path)["first"] for path in paths] == list("abcba")


def test_default_path_avoids_edited_files_and_inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = write_files(None, OLD)
    assert write_files(None, NEW, input_paths=[path / "only_old"]) != path
    (path / "first").write_text("edited")
    assert write_files(None, NEW) != path
    assert read_results(path) == OLD | {"first": "edited"}


def test_results_without_a_manifest_are_kept_and_the_remedy_is_named(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = write_files(None, OLD)
    (path / ".sctopics.json").unlink()
    with pytest.warns(UserWarning, match="counts has files .* writes to .*run_counts.* delete"):
        create_output(None).check_writable()
    with pytest.raises(ValueError, match="Move or delete those files, or choose another --output"):
        create_output(path).check_writable()
    assert read_results(path) == OLD


def test_concurrent_runs_on_different_inputs_keep_both_results(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    slow_output = create_output(None)
    with slow_output.replace_files() as staging_directory:
        (staging_directory / "first").write_text("slow")
        fast_path = write_files(None, NEW, input_id="b")
    assert (read_results(fast_path), read_results(slow_output.path)) == (NEW, {"first": "slow"})


def test_concurrent_run_on_the_same_input_fails_without_partial_results(directory):
    with pytest.raises(OSError, match="Could not write"):  # noqa: PT012, SIM117
        with create_output(directory).replace_files() as staging_directory:
            (staging_directory / "first").write_text("slow")
            write_files(directory, NEW)
    assert read_results(directory) == NEW


@pytest.mark.parametrize("error", [KeyboardInterrupt, OSError])
def test_error_at_any_rename_preserves_previous_results(directory, tmp_path, error):
    def raise_error():
        raise error

    expected = read_tree(tmp_path)
    for step in count():
        with pytest.MonkeyPatch.context() as patch:
            inject_fault(step, raise_error, patch)
            try:
                write_files(directory, NEW)
                break
            except error:
                assert read_tree(tmp_path) == expected
    assert step >= 4


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork and SIGKILL")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_sigkill_at_any_rename_never_mixes_two_runs(directory, tmp_path):
    def kill_process():
        os.kill(os.getpid(), signal.SIGKILL)

    expected = read_tree(tmp_path)
    is_exclusive = not (directory / "notes").exists() and Path.cwd() != directory
    for step in count():
        if (pid := os.fork()) == 0:
            try:
                inject_fault(step, kill_process, pytest.MonkeyPatch())
                write_files(directory, NEW)
            finally:
                os._exit(0)
        was_killed, actual = os.WIFSIGNALED(os.waitpid(pid, 0)[1]), read_results(directory)
        assert len(set(actual.values())) <= 1
        assert actual in (OLD, NEW, {}) or not (is_exclusive or "first" in actual)
        write_files(directory, OLD)
        assert read_tree(tmp_path) == expected
        if not was_killed:
            break
    assert step >= 4
    assert actual == NEW


def test_check_writable_rejects_a_file_or_a_conflicting_subdirectory(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(OSError, match="choose another --output"):
        create_output(tmp_path / "file").check_writable()
    (tmp_path / "second").mkdir()
    with pytest.raises(ValueError, match="would replace 'second'"):
        create_output(tmp_path).check_writable()
