"""Readers of text tables of numbers with named rows and columns: counts, and programs."""

from contextlib import suppress
from itertools import chain
from pathlib import Path

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from .._arguments import format_names
from .._input import is_numbered
from .._input._text_tables import align_header, open_text_table, read_text_lines, read_text_table
from ._layouts import strip_gzip_suffix
from ._sparse_matrices import convert_numeric_columns

_FIELDS_PER_CHUNK = 2**24
_PREVIEW_ROW_COUNT = 50
_MISSING_VALUES = ("", "NA", "N/A", "n/a", "#N/A", "NaN", "nan")
#: Rows or columns of sums, and HTSeq's and STAR's counts of unassigned reads.
_SUMMARY_NAME = r"(grand )?totals?|sum|__[a-z_]+|N_(unmapped|multimapping|noFeature|ambiguous)"
#: Includes local formats, so that such a column is reported instead of taken for an annotation.
_NUMBER = r"[+-]?\.?\d[\d.,' ]*([eE][+-]?\d+)?"
#: Numeric columns that describe a gene, as those of featureCounts do.
_ANNOTATION_COLUMN = rf"chr|start|end|(gene.?|eff.*)?length|width|entrez.*|{_SUMMARY_NAME}"
#: Numeric annotations of a cell, as Seurat and scanpy name them, among the genes.
_CELL_ANNOTATION = (
    r"(.*[_. ])?(cluster(s|.?id)?|snn_res.*)|(cell|sample|batch|donor|patient|animal)(.?id)?|fov"
    r"|leiden|louvain|n.?(count|feature|umi|gene)s?(_.*)?|(total|pct|percent)[_. ].*"
)
_CELL_NAME = r".*[ACGT]{8}.*|(cell|spot|barcode|sample).?\d.*|(SRR|ERR|GSM)\d{5}.*"
_GENE_ID = r"(.*_)?(ENS[A-Z]*[GT]|FBgn|WBGene|AT\dG)\d{5}.*|(gene|peak).?\d+|chr\w+[:_-]\d+[_-]\d+"
_GENE_SYMBOL = r"[A-Z][A-Z\d.-]{1,14}"
#: Symbols have more distinct values without their digits than wells A1 to P24 or numbered cells.
_MIN_SYMBOL_STEM_COUNT = 25


def is_text_table(path: Path) -> bool:
    """Return whether the suffix of `path` is that of a delimited text table."""
    return strip_gzip_suffix(path).suffix.lower() in (".csv", ".tsv", ".txt", ".tab")


def read_program_table(path: Path) -> pd.DataFrame:
    """Read a table of programs in the file's orientation. Missing values are NaN."""
    table = _set_row_names(read_text_table(path, skiprows=_count_comment_lines(path)))
    is_value, is_annotation = _classify_columns(table, f"entrez.*|{_SUMMARY_NAME}")
    row_names = _resolve_row_names(table.loc[:, is_annotation]).index
    table = table.loc[:, is_value].set_axis(row_names)
    is_missing = table.isin(_MISSING_VALUES).to_numpy()
    programs = np.full(table.shape, np.nan)
    programs[~is_missing] = _parse_numbers(table, ~is_missing, np.float64)
    return pd.DataFrame(programs, table.index, table.columns)


def read_count_table(path: Path) -> AnnData:
    """Read a table of counts in either orientation, in chunks that are stored as sparse."""
    blocks, annotations = [], []
    with open_text_table(path, skiprows=_count_comment_lines(path), dtype=object) as reader:
        preview = _set_row_names(reader.get_chunk(_PREVIEW_ROW_COUNT))
        is_count, is_annotation = _classify_columns(preview, _ANNOTATION_COLUMN)
        reader.chunksize = -(-_FIELDS_PER_CHUNK // preview.shape[1])
        for chunk in chain([preview], map(_set_row_names, reader)):
            fields = chunk.loc[:, is_count]
            is_nonzero = fields.to_numpy() != "0"
            values = _parse_numbers(fields, is_nonzero, np.float32)
            blocks.append(sparse.csr_matrix((values, is_nonzero.nonzero()), fields.shape))
            blocks[-1].eliminate_zeros()
            annotations.append(chunk.loc[:, is_annotation])
    row_table = _resolve_row_names(pd.concat(annotations))
    column_table = pd.DataFrame(index=preview.columns[is_count].str.strip())
    has_genes_in_rows = _has_genes_in_rows(row_table.index, column_table.index)
    row_table = convert_numeric_columns(row_table.rename_axis(None).astype(str))
    counts, obs, var = sparse.vstack(blocks, "csr"), row_table, column_table
    if has_genes_in_rows:
        counts, obs, var = counts.T.tocsr(), var, obs
    is_gene = ~var.index.str.fullmatch(_CELL_ANNOTATION, case=False)
    for name, values in zip(var.index[~is_gene], counts[:, ~is_gene].toarray().T, strict=True):
        obs[name] = pd.to_numeric(values, downcast="integer")
    return AnnData(counts[:, is_gene], obs, var[is_gene])


def _count_comment_lines(path: Path) -> int:
    """Count the comments before the header, as of BD and featureCounts, and Excel's "sep="."""
    lines = read_text_lines(path, nrows=_PREVIEW_ROW_COUNT)
    return int(lines.str.match(r'"?(##|# |#[^\t,;]*$|sep=)|[\s,;]*$').argmin())


def _set_row_names(table: pd.DataFrame) -> pd.DataFrame:
    """Index by the row names, and drop empty rows and summary rows."""
    table = align_header(table)
    fields, names, columns = table.to_numpy(), table.index, table.columns
    # Under R's header, which is one field short, pandas has already set the index.
    if names.dtype.kind != "O":
        fields, names, columns = fields[:, 1:], pd.Index(table.iloc[:, 0]), columns[1:]
    names = names.fillna("").astype(str).str.strip()
    for row in fields[names == ""]:
        if row[pd.notna(row)].any():
            raise ValueError(f"the row that starts with {format_names(row, 3)} has no name")
    is_kept = ~names.str.fullmatch(f"|{_SUMMARY_NAME}", case=False)
    return pd.DataFrame(fields[is_kept], names[is_kept], columns, dtype=object)


def _resolve_row_names(annotations: pd.DataFrame) -> pd.DataFrame:
    """Validate the index, and replace row numbers by the first column of text."""
    names = annotations.index
    if (
        is_numbered(names)
        and annotations.shape[1]
        and 2 * annotations.iloc[:, 0].nunique() > len(names)
    ):
        return annotations.set_index(annotations.columns[0])
    is_numeric = pd.to_numeric(names, errors="coerce").notna().all()
    if is_numeric and not (names.is_unique and names.str.isdigit().all()):
        raise ValueError(f"the first column must name the rows, but has {format_names(names, 3)}")
    return annotations


def _classify_columns(
    preview: pd.DataFrame, annotation_pattern: str
) -> tuple[np.ndarray, np.ndarray]:
    """Return the masks of the columns of values and of the columns that annotate the rows."""
    fields = pd.Series(preview.to_numpy().ravel(), dtype=str).fillna("").str.strip()
    is_numeric = fields.str.fullmatch(_NUMBER).to_numpy().reshape(preview.shape).any(axis=0)
    is_empty = (fields == "").to_numpy().reshape(preview.shape).all(axis=0)
    is_count = is_numeric & ~preview.columns.str.fullmatch(annotation_pattern, case=False)
    if not is_count.any():
        raise ValueError(
            "it has no column of numbers after the row names. The first line must be the header, "
            "and a .tsv file must be tab-separated"
        )
    # pandas appends ".1" to a repeated name, and a row of counts has repeated values.
    names = preview.columns[is_count]
    if names.str.fullmatch(_NUMBER).all() and (names + ".1").isin(names).any():
        raise ValueError(f"the first line must name the columns, but has {format_names(names, 3)}")
    return is_count, ~is_count & ~is_empty


def _parse_numbers(table: pd.DataFrame, mask: np.ndarray, dtype: type) -> np.ndarray:
    """Return the fields of `table` in `mask` as numbers, or raise for the first invalid one."""
    fields = table.to_numpy()[mask]
    with suppress(ValueError):
        if not np.isnan(values := fields.astype(dtype)).any():
            return values
    index = np.isnan(pd.to_numeric(fields, errors="coerce")).argmax()
    row, column = np.argwhere(mask)[index]
    raise ValueError(
        f"row {table.index[row]!r}, column {table.columns[column]!r} has {fields[index]!r}. Each "
        "field must be a number, with '.' as the decimal mark and no thousands separator"
    )


def _score_as_genes(names: pd.Index) -> int:
    """Return 1 if most of `names` look like genes, -1 if they look like cells, and otherwise 0."""
    if names.str.fullmatch(_CELL_NAME, case=False).mean() > 0.5:
        return -1
    symbols = names[names.str.fullmatch(_GENE_SYMBOL, case=False)]
    stem_count = symbols.str.replace(r"\d", "", regex=True).nunique()
    are_symbols = 2 * len(symbols) > len(names) and stem_count >= _MIN_SYMBOL_STEM_COUNT
    return int(are_symbols or names.str.fullmatch(_GENE_ID, case=False).mean() > 0.5)


def _has_genes_in_rows(row_names: pd.Index, column_names: pd.Index) -> bool:
    """Infer the orientation from the names, or else from the header of the first column."""
    if difference := _score_as_genes(row_names) - _score_as_genes(column_names):
        return difference > 0
    header = str(row_names.name).lower()
    if header.startswith(("gene", "feature", "symbol", "peak", "entrez")):
        return True
    if header.startswith(("cell", "barcode", "spot", "sample")):
        return False
    raise ValueError(
        f"either its rows ({format_names(row_names, 3)}) or its columns "
        f"({format_names(column_names, 3)}) could be the genes. Set the header of the first column "
        "to 'gene' or 'cell'"
    )
