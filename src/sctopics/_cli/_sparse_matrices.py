"""Readers of Matrix Market files and 10x HDF5 files.

As in scanpy, `var_names` are the symbols and ``var["gene_ids"]`` the ids.
"""

from collections import UserDict
from glob import escape
from pathlib import Path

import anndata as ad
import h5py
import pandas as pd
from scipy.io import mminfo
from threadpoolctl import threadpool_limits

from .._core.simd.threads import get_thread_count
from .._input._text_tables import read_text_table
from ._layouts import find_companion, glob_files, strip_gzip_suffix

#: The lists of cells and genes, which may have any of the suffixes .tsv, .txt, .csv and .bed.
_CELL_FILE_STEMS = ("barcodes", "cell_metadata", "cell_names", "cellnames", "cells")
_GENE_FILE_STEMS = ("features", "all_genes", "genes", "gene_names", "genenames", "peaks")
#: A column name that marks a header line. The files of 10x and kallisto have no header.
_HEADER_FIELD = (
    r"|x|V1|0|id|index|name|symbol|bc.wells|chr(om)?"
    r"|(gene|feature|cell|barcode|peak|ensembl)[a-z_.]*"
)
#: Columns of Parse and scanpy that are moved to the front, where 10x has them.
_LABEL_COLUMNS = ("bc_wells", "gene_id", "gene_ids", "gene_name")


def read_matrix_market(matrix_path: Path) -> ad.AnnData:
    """Read an .mtx file in either orientation, with its lists of cells and genes."""
    cell_path = find_companion(matrix_path, _CELL_FILE_STEMS)
    gene_path = find_companion(matrix_path, _GENE_FILE_STEMS)
    shape = mminfo(matrix_path)[:2]
    cells, genes = _read_labels(cell_path, shape), _read_labels(gene_path, shape)
    if sorted(shape) != sorted([len(cells), len(genes)]):
        raise ValueError(
            f"{matrix_path.name} has the shape {shape}, but {cell_path.name} lists {len(cells):,} "
            f"cells and {gene_path.name} lists {len(genes):,} genes"
        )
    # SciPy would parse the file on every core.
    with threadpool_limits(get_thread_count(), user_api="scipy"):
        counts = ad.io.read_mtx(matrix_path).X
    # Of a square matrix, only those of kallisto and Parse are cells x genes.
    is_cell_major = "cells_x_" in matrix_path.name or "cell_metadata" in cell_path.name
    if shape[0] == len(genes) and not (shape[0] == len(cells) and is_cell_major):
        counts = counts.T.tocsr()
    if genes.shape[1] == 1:
        # kallisto lists the symbols in a second file.
        for path in glob_files(
            gene_path.parent, [escape(gene_path.name.split(".txt")[0]) + ".names.txt"]
        ):
            genes["symbol"] = _read_labels(path, shape).iloc[:, 0].to_numpy()
    obs = cells.iloc[:, 1:].set_axis(pd.Index(cells.iloc[:, 0]).rename(None))
    obs = obs[[name for name in obs if isinstance(name, str)]]
    return ad.AnnData(counts, obs=convert_numeric_columns(obs), var=_create_var(genes))


def convert_numeric_columns(table: pd.DataFrame) -> pd.DataFrame:
    """Return a table of strings with NaN for empty fields, and numeric columns as numbers."""
    columns = {}
    for name, column in table.items():
        numbers = pd.to_numeric(column, errors="coerce")
        # The labels "1.1" and "1.10" are different samples, but equal numbers.
        is_numeric = numbers.nunique() == column[~column.isin(["", "NA"])].nunique()
        columns[name] = numbers if is_numeric else column.mask(column == "").astype("category")
    return table.assign(**columns)


def _read_labels(path: Path, matrix_shape: tuple[int, int]) -> pd.DataFrame:
    """Read a list of cells or genes. Its columns are named only if it has a header."""
    # Parse's tables have several columns, so pandas can infer their separator.
    is_parse_table = "all_genes" in path.name or "cell_metadata" in path.name
    separator = "," if strip_gzip_suffix(path).suffix == ".csv" else "\t"
    table = read_text_table(path, separator=None if is_parse_table else separator, header=None)
    if table.shape[1] == 1 and table.iloc[:, 0].str.contains(r'[,;\t]|"$|^ENS\S+ ').all():
        raise ValueError(
            f"the fields of {table.iloc[0, 0]!r} in {path.name} must be separated by {separator!r}"
        )
    first_row = table.iloc[0]
    has_extra_line = len(table) not in matrix_shape and len(table) - 1 in matrix_shape
    if has_extra_line and first_row.str.fullmatch(_HEADER_FIELD, False).any():
        table = table.iloc[1:].set_axis(list(first_row), axis=1)
        if label_columns := [name for name in _LABEL_COLUMNS if name in table]:
            table = table[[*label_columns, *table.columns.drop(label_columns)]]
    row_numbers = pd.to_numeric(table.iloc[:, 0], errors="coerce")
    has_row_numbers = table.shape[1] > 1 and (row_numbers.diff()[1:] == 1).all()
    return table.iloc[:, int(has_row_numbers) :]


def _create_var(features: pd.DataFrame) -> pd.DataFrame:
    """Interpret the columns as id, symbol and type (the last two optional), or as BED's."""
    ids, *columns = (column for _, column in features.items())
    if len(columns) >= 2 and all(column.str.isdigit().all() for column in columns[:2]):
        ids, columns = ids + ":" + columns[0] + "-" + columns[1], []
    names = ids
    if columns and not columns[0].str.isdigit().all():
        symbols = columns[0].where(columns[0] != "", ids)
        # Feature types and genomes repeat, whereas symbols are mostly distinct.
        if 2 * symbols.nunique() > len(symbols):
            names, columns = symbols, columns[1:]
    var = pd.DataFrame({"gene_ids": ids})
    if columns:
        var["genome" if columns[0].name == "genome" else "feature_types"] = columns[0]
    return var.set_axis(pd.Index(names).rename(None))


class _CsrGroup(h5py.Group):
    """A 10x matrix with anndata's attributes: genes x cells in CSC is cells x genes in CSR."""

    @property
    def attrs(self) -> UserDict[str, object]:
        return UserDict({"encoding-type": "csr_matrix", "shape": self["shape"][:][::-1]})


def open_10x_h5(group: h5py.Group) -> ad.AnnData:
    """Open the matrix group of Cell Ranger 3 or later, and leave its counts on disk."""
    columns = ("id", "name", "feature_type")
    features = pd.DataFrame({name: group["features"][name].asstr("utf-8")[:] for name in columns})
    obs = pd.DataFrame(index=group["barcodes"].asstr("utf-8")[:])
    return ad.AnnData(ad.io.sparse_dataset(_CsrGroup(group.id)), obs, _create_var(features))
