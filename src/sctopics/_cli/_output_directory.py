"""The output directory, whose files are replaced atomically and only if the command wrote them.

A manifest records the input and each file's digest. A file that is not in it, or has changed
since, is the user's. Results are written to a hidden staging directory, which is then renamed to
the output directory. If that has other files too, or cannot be renamed, the previous results are
moved out before the new ones are moved in, so that the files of two runs are never mixed.
"""

import hashlib
import json
import os
import shutil
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from glob import escape
from itertools import count
from pathlib import Path
from typing import Any
from uuid import uuid4

from .._arguments import format_names, warn_user

_MANIFEST_NAME = ".sctopics.json"


@dataclass
class OutputDirectory:
    """A directory for the results of one input."""

    #: The value of --output. If None, the first default path without a conflict is used.
    requested_path: Path | None
    #: Names for the default path: the sample's, then those of its parent directories.
    sample_names: Sequence[str]
    #: Identifies the input, such as by its resolved path.
    input_id: str
    #: The files that this run may write. The first is present only if all others are.
    file_names: Sequence[str]
    #: Files that this run reads, which it must not replace.
    input_paths: Collection[Path] = ()
    path: Path = field(init=False)

    def check_writable(self) -> None:
        """Raise, before the fit, if the results could not be written without data loss."""
        default_path = next(self._iterate_candidates())
        with self._create_staging_directory(self._select_path()):
            if self.path != default_path:
                warn_user(
                    f"{default_path} has files that are not unchanged results for this input, so "
                    f"they are kept and this run writes to {self.path}. To write there instead, "
                    "move or delete them."
                )

    @contextmanager
    def replace_files(self) -> Iterator[Path]:
        """Yield an empty directory to write to. Unless an error occurs, publish its files."""
        with self._create_staging_directory(self._select_path()) as staging_directory:
            new, old = staging_directory / "new", staging_directory / "old"
            new.mkdir()
            yield new
            digests = {path.name: _hash_file(path) for path in new.iterdir()}
            manifest = {"input": self.input_id, "files": digests}
            (new / _MANIFEST_NAME).write_text(json.dumps(manifest, indent=2), encoding="utf-8")
            for path in new.iterdir():
                with path.open("r+b") as file:
                    os.fsync(file.fileno())  # A network disk may report only now that it is full.
            # A concurrent run on another input may have taken the default path by now.
            _rename_all(self._plan_renames(self._select_path(), new, old))

    def _select_path(self) -> list[Path]:
        """Set `path` to a directory without conflicts, and return its replaceable files."""
        for candidate in self._iterate_candidates():
            self.path = candidate
            manifest = _read_manifest(self.path)
            is_other_input = manifest.get("input", self.input_id) != self.input_id
            if not self.requested_path and (self.path.is_file() or is_other_input):
                continue
            previous_files = _list_unchanged_files(self.path, manifest)
            targets = [self.path / name for name in self.file_names]
            conflicts = [
                path
                for path in dict.fromkeys(targets + previous_files)
                if os.path.lexists(path)
                and (path not in previous_files or any(map(path.samefile, self.input_paths)))
            ]
            if not conflicts:
                return previous_files
        raise ValueError(
            f"Writing to {self.path} would replace "
            f"{format_names(path.name for path in conflicts)}, which this run reads, or which "
            f"{_MANIFEST_NAME} does not list as unchanged results (sctopics 0.3 wrote no such "
            "list). Move or delete those files, or choose another --output."
        )

    def _iterate_candidates(self) -> Iterator[Path]:
        if self.requested_path:
            yield self.requested_path
            return
        yield Path("sctopics_results", self.sample_names[0])
        qualified_name = "_".join(reversed(self.sample_names[:2]))
        for number in count(1):
            yield Path("sctopics_results", qualified_name + f"_{number}" * (number > 1))

    def _is_renamable(self, previous_files: list[Path]) -> bool:
        path = self.path.resolve()
        names = {_MANIFEST_NAME, *(file.name for file in previous_files)}
        return not path.exists() or (
            all(entry.name in names for entry in path.iterdir())
            and all(os.access(directory, os.W_OK) for directory in (path, path.parent))
            and path.stat().st_uid == getattr(os, "getuid", int)()  # Windows has no user ids.
            and not (os.path.ismount(path) or path == Path.cwd())
        )

    def _plan_renames(
        self, previous_files: list[Path], new: Path, old: Path
    ) -> list[tuple[Path, Path]]:
        path = self.path.resolve()
        if not path.exists():
            return [(new, path)]
        if self._is_renamable(previous_files):
            shutil.copymode(path, new)
            return [(path, old), (new, path)]
        old.mkdir()
        # The first file name leaves first and arrives last. The manifest does the opposite, so
        # that it describes every file that is present at any instant.
        old_names = sorted((file.name for file in previous_files), key=self.file_names[0].__ne__)
        new_names = [_MANIFEST_NAME, *reversed(self.file_names)]
        renames = [(path / name, old / name) for name in (*old_names, _MANIFEST_NAME)]
        renames += [(new / name, path / name) for name in new_names]
        return [(source, target) for source, target in renames if source.exists()]

    @contextmanager
    def _create_staging_directory(self, previous_files: list[Path]) -> Iterator[Path]:
        path, staging_directory = self.path.resolve(), None
        # Concurrent runs on other inputs must not remove this directory as stale.
        input_digest = hashlib.sha256(os.fsencode(self.input_id)).hexdigest()[:8]
        prefix = f".{path.name}.unfinished-{input_digest}-"
        try:
            _remove_stale_directories([path.parent, path], prefix)
            parent = path.parent if self._is_renamable(previous_files) else path
            staging_directory = parent / f"{prefix}{uuid4().hex[:8]}"
            staging_directory.mkdir(parents=True)
            yield staging_directory
        except OSError as error:
            raise OSError(
                f"Could not write to {self.path} ({error.strerror or error}). Nothing there has "
                "changed. Fix the cause, or choose another --output."
            ) from error
        finally:
            if staging_directory is not None:
                shutil.rmtree(staging_directory, ignore_errors=True)


def _hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _read_manifest(directory: Path) -> dict[str, Any]:
    """Return the manifest, or an empty one if it is missing or corrupt."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        manifest = json.loads((directory / _MANIFEST_NAME).read_bytes())
        return {"input": manifest["input"], "files": dict(manifest["files"])}
    return {}


def _list_unchanged_files(directory: Path, manifest: dict[str, Any]) -> list[Path]:
    digests = manifest.get("files", {})
    paths = [path for path in sorted(directory.glob("*")) if path.name in digests]
    return [path for path in paths if path.is_file() and _hash_file(path) == digests[path.name]]


def _remove_stale_directories(parents: Iterable[Path], prefix: str) -> None:
    """Remove the staging directories of killed runs."""
    for path in [path for parent in parents for path in parent.glob(f"{escape(prefix)}*")]:
        # Renamed first, so that a run that is still writing there fails as a whole.
        with suppress(OSError):
            shutil.rmtree(path.rename(path.with_name(f"{prefix}{uuid4().hex[:8]}")))


def _rename_all(renames: list[tuple[Path, Path]]) -> None:
    """Apply all (source, target) renames, or roll back those that were applied."""
    started = []
    try:
        for source, target in renames:
            started.append((source, target))
            source.rename(target)
    except BaseException:
        for source, target in reversed(started):
            if not os.path.lexists(source):
                target.rename(source)
        raise
