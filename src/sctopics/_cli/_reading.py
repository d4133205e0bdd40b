"""Opening the input in any supported format, with large matrices left on disk."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import anndata as ad
import h5py
import pandas as pd

from .._core.matrix.reading import is_in_memory
from ._dense_tables import is_text_table, read_count_table, read_program_table
from ._layouts import find_matrix, strip_gzip_suffix
from ._sample_metadata import add_sample_metadata
from ._sparse_matrices import open_10x_h5, read_matrix_market

#: Larger matrices stay on disk, and out of the results. About 67 million non-zeros: up to there,
#: the counts and their copy in the output fit a laptop's memory.
MAX_IN_MEMORY_BYTES = 2**29
_ACCEPTED_FORMATS = (
    "an .h5ad file, a Zarr directory, a 10x .h5 file, an .mtx file, a .csv, .tsv or .txt table, "
    "or the output directory of a 10x pipeline, STARsolo, kallisto or Parse"
)
_ARCHIVE_SUFFIXES = (".gz", ".tgz", ".tar", ".zip", ".bz2", ".xz", ".zst", ".7z")


@contextmanager
def _report_read_errors(path: Path) -> Iterator[None]:
    try:
        with warnings.catch_warnings():
            # These recommend Python calls for conditions that the analysis handles.
            warnings.filterwarnings("ignore", ".*names are not unique|Transforming to str index")
            yield
    except MemoryError:
        raise
    except Exception as error:  # A corrupt file can make a reader raise any exception.
        if str(error).startswith(str(path)):
            raise ValueError(str(error)) from error
        raise ValueError(f"{path} could not be read: {str(error).rstrip('.')}.") from error


def locate_matrix(path: Path) -> Path:
    """Return the file or Zarr directory that holds the counts of the input `path`."""
    if not path.exists():
        raise ValueError(f"There is no file {path}. Pass {_ACCEPTED_FORMATS}.")
    if not path.is_dir() or any((path / name).exists() for name in (".zgroup", "zarr.json")):
        return path
    with _report_read_errors(path):
        return find_matrix(path)


def read_input(path: Path, open_files: ExitStack) -> ad.AnnData:
    """Read any input. If its matrices stay on disk, the file is open until `open_files` closes."""
    path = locate_matrix(path)
    with _report_read_errors(path):
        if path.is_dir():
            import zarr

            return _read_anndata(zarr.open_group(path, mode="r"), partial(ad.read_zarr, path))
        if is_text_table(path):
            adata = read_count_table(path)
        elif strip_gzip_suffix(path).suffix == ".mtx":
            adata = read_matrix_market(path)
        elif not h5py.is_hdf5(path) and path.suffix not in (".h5", ".h5ad"):
            raise _create_format_error(path)
        elif "obs" in (file := open_files.enter_context(h5py.File(path, "r"))):
            return _read_anndata(file, partial(ad.read_h5ad, path))
        else:
            adata = _read_10x(file, path)
        adata.var_names_make_unique()
        add_sample_metadata(adata, path)
        return adata


def read_reference(path: Path, open_files: ExitStack) -> ad.AnnData | pd.DataFrame:
    """Read the argument of --project: an AnnData, or a text table of programs."""
    if not is_text_table(locate_matrix(path)):
        return read_input(path, open_files)
    with _report_read_errors(path):
        return read_program_table(path)


def is_on_disk(adata: ad.AnnData) -> bool:
    """Return whether `read_input` left the matrices on disk."""
    matrices = [adata.X, *adata.layers.values(), None if adata.raw is None else adata.raw.X]
    return any(matrix is not None and not is_in_memory(matrix) for matrix in matrices)


def _create_format_error(path: Path) -> ValueError:
    if path.suffix in _ARCHIVE_SUFFIXES:
        problem = f"it is compressed or archived ({path.suffix}). Extract it first"
    else:
        problem = f"its format ({path.suffix or 'no suffix'}) is not supported. Convert it to .h5ad"
    return ValueError(f"{problem}. The input must be {_ACCEPTED_FORMATS}")


def _read_10x(file: h5py.File, path: Path) -> ad.AnnData:
    import scanpy as sc

    # Before Cell Ranger 3, each genome has its own group.
    genomes = [name for name in file if f"{name}/barcodes" in file]
    if not genomes:
        raise _create_format_error(path)
    if "matrix/features" in file and _count_bytes(file["matrix"]) > MAX_IN_MEMORY_BYTES:
        return open_10x_h5(file["matrix"])
    if len(genomes) == 1:
        return sc.io.read_10x_h5(path, gex_only=False)
    parts = {genome: sc.io.read_10x_h5(path, genome=genome) for genome in genomes}
    return ad.concat(parts, axis="var", join="outer", label="genome")


def _count_bytes(element: Any) -> int:
    """Return the in-memory size of a stored dense array, or of a sparse matrix's group."""
    if hasattr(element, "dtype"):
        return int(element.size) * element.dtype.itemsize
    return sum(_count_bytes(element[name]) for name in ("data", "indices"))


def _read_anndata(root: Any, read_in_memory: Callable[[], ad.AnnData]) -> ad.AnnData:
    """Read an HDF5 or Zarr group. Backed mode would load the layers, and `read_lazy` needs Dask."""
    if "mod" in root:
        raise ValueError('it is a MuData. Save mdata["rna"] as an .h5ad file')
    if "obs" not in root:
        raise ValueError("it has no AnnData")
    # Only anndata's whole-file readers support the encodings from before its version 0.7.
    if "encoding-type" not in root["obs"].attrs:
        return read_in_memory()
    byte_counts = []

    def open_matrix(read: Callable[[Any], Any], _name: str, element: Any, *, iospec: Any) -> Any:
        is_sparse = iospec.encoding_type in ("csr_matrix", "csc_matrix")
        if not is_sparse and getattr(element, "ndim", 0) != 2:
            return read(element)
        byte_counts.append(_count_bytes(element))
        return ad.io.sparse_dataset(element) if is_sparse else element

    def read_slots(group: Any, *names: str) -> dict[str, Any]:
        return {name: ad.io.read_elem(group[name]) for name in names if name in group}

    slots = {
        name: ad.experimental.read_dispatched(root[name], open_matrix)
        for name in ("X", "layers", "raw/X")
        if name in root
    }
    if sum(byte_counts) <= MAX_IN_MEMORY_BYTES:
        return read_in_memory()
    if "raw/X" in slots:
        slots["raw"] = {"X": slots.pop("raw/X"), **read_slots(root["raw"], "var", "varm")}
    return ad.AnnData(**slots, **read_slots(root, "obs", "var", "obsm", "varm", "uns"))
