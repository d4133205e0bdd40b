"""Execution of HOMER's findMotifsGenome.pl, and parsing of its results."""

import os
import re
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd

from .._input._text_tables import read_text_table

#: HOMER interpolates its arguments into shell commands, some of them without quotes.
_SAFE_ARGUMENT = re.compile(r"[\w@%+=:,./-]+")
_COLUMNS = {
    "motif": str,
    "consensus": str,
    "pvalue": str,
    "log_pvalue": float,
    "qvalue": float,
    "n_targets": float,
    "target_percent": str,
    "n_background": float,
    "background_percent": str,
}


def run_homer(
    regions: pd.DataFrame,
    background: pd.DataFrame | None,
    *,
    genome: str,
    options: Sequence[str],
    executable: str,
    output_dir: Path | None,
) -> pd.DataFrame:
    """Return the known motifs enriched in `regions`, a table of the six BED columns."""
    program = shutil.which(executable)
    if program is None:
        raise FileNotFoundError(
            f"HOMER's {executable!r} is not on the PATH, or is not executable. Install HOMER and "
            "its genome (http://homer.ucsd.edu/homer/), or pass the program's path as executable."
        )
    # HOMER calls its other programs by name.
    search_path = f"{Path(program).absolute().parent}{os.pathsep}{os.environ.get('PATH', '')}"
    # A temporary directory has a shell-safe name, and no results of a previous run.
    with TemporaryDirectory(prefix="sctopics-homer-") as name:
        directory = Path(name)
        arguments = [_write_bed(regions, directory / "regions.bed"), genome, name, *options]
        if background is not None:
            arguments += ["-bg", _write_bed(background, directory / "background.bed")]
        for argument in arguments:
            if not _SAFE_ARGUMENT.fullmatch(argument):
                raise ValueError(
                    f"HOMER passes its arguments to a shell, so {argument!r} is not allowed: use "
                    "only letters, digits and _@%+=:,./- (for a path, a link with such a name)."
                )
        if output_dir is not None:
            output_dir.mkdir(parents=True, exist_ok=True)
        log, results = directory / "homer.log", directory / "knownResults.txt"
        with log.open("w") as stream:
            status = subprocess.call(
                [program, *arguments],
                stdin=subprocess.DEVNULL,
                stdout=stream,
                stderr=stream,
                env=os.environ | {"PATH": search_path},
            )
        if output_dir is not None:
            (output_dir / results.name).unlink(missing_ok=True)
            for item in directory.iterdir():
                if item.is_dir():
                    shutil.copytree(item, output_dir / item.name, dirs_exist_ok=True)
                else:
                    shutil.copyfile(item, output_dir / item.name)
        # HOMER exits with 0 after most of its errors.
        if status != 0 or not results.exists():
            lines = log.read_text(errors="replace").strip().splitlines()
            errors = [line for line in lines[:-10] if "!!" in line][:10]
            raise RuntimeError(
                f"{executable} failed (exit status {status}"
                f"{'' if results.exists() else ', no knownResults.txt'}). Check that the genome "
                f"{genome!r} is installed. It printed:\n" + "\n".join(errors + lines[-10:])
            )
        return _read_known_results(results)


def _write_bed(regions: pd.DataFrame, path: Path) -> str:
    regions.to_csv(path, sep="\t", header=False, index=False)
    return str(path)


def _read_known_results(path: Path) -> pd.DataFrame:
    try:
        table = read_text_table(path, separator="\t").reset_index(drop=True)
        table = table.set_axis(list(_COLUMNS), axis=1).astype(_COLUMNS)
        for column in ("target_percent", "background_percent"):
            table[column] = table[column].str.rstrip("%").astype(float)
    except ValueError as error:
        raise RuntimeError(f"HOMER's knownResults.txt could not be read: {error}") from error
    if table.empty:
        raise RuntimeError(
            "HOMER's knownResults.txt lists no motif. Check that the regions' chromosomes are "
            "named as in the genome ('chr1' or '1')."
        )
    # The file rounds p-values to a power of ten; their natural logs have four digits.
    return table.assign(pvalue=np.exp(table["log_pvalue"]))
