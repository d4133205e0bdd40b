"""Saving a solver to a file at intervals, and resuming from it."""

import json
import os
from collections.abc import Mapping
from hashlib import sha256
from pathlib import Path
from time import monotonic
from typing import Any
from zipfile import BadZipFile

import numpy as np

from .alternating import AlternatingSolver, Progress
from .problem import Problem
from .solver import SolverOptions
from .state import SolverState

_REMEDY = "Delete it, or pass another path as checkpoint."


def hash_arrays(*arrays: Any) -> str:
    """Return a digest of the values of `arrays`, any of which may be None."""
    digest = sha256()
    for array in arrays:
        digest.update(b"none" if array is None else np.ascontiguousarray(array).data)
    return digest.hexdigest()


class Checkpoint:
    """A file that is valid for one problem, and for the call's arguments in `identity`."""

    def __init__(self, path: Path, interval_seconds: float, identity: Mapping[str, Any]) -> None:
        self.path, self._interval_seconds = path, interval_seconds
        self._identity = json.loads(json.dumps(identity))

    def load_solver(self, problem: Problem, options: SolverOptions) -> AlternatingSolver | None:
        """Add `problem` to the identity. Return the saved solver, or None if there is no file."""
        model = problem.model
        self._identity["data"] = hash_arrays(
            # Single precision hides the order in which the blocks were summed.
            *(np.asarray(values, np.float32) for values in problem.counts.margins),
            None if model.offset is None else model.offset.codes,
            *model.hyperparameters.values(),
            *(model.free_cells, model.free_genes, model.fixed_factors),
        )
        if not self.path.exists():
            return None
        try:
            with self.path.open("rb") as file:
                arrays = np.lib.npyio.NpzFile(file).items()
                saved: dict[str, Any] = {name: array[()] for name, array in arrays}
            identity = json.loads(saved["identity"])
        except (BadZipFile, KeyError, ValueError) as error:
            raise ValueError(
                f"{self.path} is damaged, or is not a checkpoint. {_REMEDY}"
            ) from error
        differing = [name for name, value in self._identity.items() if identity.get(name) != value]
        if differing:
            raise ValueError(
                f"The checkpoint {self.path} is from a fit with other {', '.join(differing)}. "
                + _REMEDY
            )
        problem = problem.with_hyperparameters(saved)
        state = SolverState.from_values(problem, saved["loadings"], saved["factors"])
        solver = AlternatingSolver(state, options)
        progress = [Progress(*row) for row in json.loads(saved["progress"])]
        solver.restore_history(saved["losses"].tolist(), progress)
        return solver

    def run_solver(self, solver: AlternatingSolver) -> None:
        """Run `solver` to the end. Save it after its first iteration, at intervals, and last."""
        last_save_time = -np.inf
        while not solver.run(max_iterations=1).is_finished:
            if monotonic() - last_save_time >= self._interval_seconds:
                self._save_solver(solver)
                last_save_time = monotonic()
        self._save_solver(solver)

    def _save_solver(self, solver: AlternatingSolver) -> None:
        """Write a temporary file, and rename it once it is complete."""
        loadings, factors = solver.best_state.get_values()
        arrays: dict[str, Any] = {
            "identity": json.dumps(self._identity),
            "loadings": loadings.astype(np.float32),
            "factors": factors.astype(np.float32),
            "losses": solver.losses,
            "progress": json.dumps(solver.progress),
        }
        hyperparameters = solver.problem.model.hyperparameters
        arrays |= {name: value for name, value in hyperparameters.items() if value is not None}
        temporary_path = self.path.with_name(self.path.name + ".partial")
        try:
            with temporary_path.open("wb") as file:
                np.savez(file, **arrays)
                file.flush()
                os.fsync(file.fileno())
            temporary_path.replace(self.path)
        except OSError as error:
            raise OSError(
                error.errno,
                f"Could not write the checkpoint {self.path} ({error.strerror}). Any earlier "
                "checkpoint is intact: free some disk space, and repeat the call to resume.",
            ) from error
        finally:
            temporary_path.unlink(missing_ok=True)
