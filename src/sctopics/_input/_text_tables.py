"""Reading delimited text tables. pandas decompresses, decodes and splits them."""

import csv
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from zlib import error as zlib_error

import numpy as np
import pandas as pd

_TAB_SEPARATED_SUFFIXES = {".tsv", ".tab", ".gmt", ".bed"}


@contextmanager
def open_text_table(
    path: Path, *, separator: str | None = None, **options: Any
) -> Iterator[pd.io.parsers.TextFileReader]:
    """Yield pandas' chunked reader of a UTF-8 table, which may be compressed.

    Without `separator`, files named .tsv, .tab, .gmt or .bed are split at tabs. For other files
    pandas infers it from the first line, which must therefore have at least two fields. `options`
    go to `pandas.read_csv`. No field is parsed as missing, because "NA" and "nan" are gene names.
    A failure while reading raises a ValueError that names `path`.
    """
    if separator is None and _TAB_SEPARATED_SUFFIXES.intersection(path.suffixes[-2:]):
        separator = "\t"
    try:
        with pd.read_csv(
            path,
            sep=separator,
            engine="c" if separator else "python",
            encoding="utf-8-sig",
            keep_default_na=False,
            iterator=True,
            **options,
        ) as reader:
            yield reader
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text. Save it with the encoding UTF-8.") from error
    except (ValueError, csv.Error, EOFError, zlib_error) as error:
        raise ValueError(f"{path} is not a valid table: {str(error).strip()}") from error


def align_header(table: pd.DataFrame) -> pd.DataFrame:
    """Undo the shift of the columns that pandas makes if only the data lines end in a separator."""
    if table.index.nlevels > 1:
        raise ValueError("the first line must be the header, but has fewer fields than the others")
    is_shifted = table.index.dtype.kind == "O" and not str(table.columns[-1]).startswith(
        "Unnamed: "
    )
    if not is_shifted or table.iloc[:, -1].fillna("").str.strip().any():
        return table
    fields = np.column_stack([table.index, table.to_numpy()[:, :-1]])
    return pd.DataFrame(fields, columns=table.columns, dtype=object)


def read_text_table(path: Path, *, separator: str | None = None, **options: Any) -> pd.DataFrame:
    """Return a table of stripped strings, without the empty rows and columns of spreadsheets.

    The arguments are those of `open_text_table`. Missing fields are "". The first line is the
    header, unless ``header=None``. If it is one field short, as R writes it, the first column
    becomes the index.
    """
    with open_text_table(path, separator=separator, dtype=object, **options) as reader:
        table = align_header(reader.read())
    # One flat array, because a table of programs can have a column for each of 30,000 genes.
    fields = pd.Series(table.to_numpy().ravel(), dtype=str).fillna("").str.strip()
    fields = fields.to_numpy().reshape(table.shape)
    names = table.columns.map(lambda name: name.strip() if isinstance(name, str) else name)
    has_value = fields != ""
    row_mask = has_value.any(axis=1)
    column_mask = has_value.any(axis=0) | ~names.astype(str).str.fullmatch(r"Unnamed: \d+|\d*")
    fields = fields[row_mask][:, column_mask]
    return pd.DataFrame(fields, table.index[row_mask], names[column_mask], dtype=object)


def read_text_lines(path: Path, **options: Any) -> pd.Series:
    """Return the lines of a text file, including empty ones. `options` go to `pandas.read_csv`."""
    options |= {"quoting": csv.QUOTE_NONE, "skip_blank_lines": False, "dtype": str}
    with open_text_table(path, separator="\x1f", names=["line"], **options) as reader:
        return reader.read()["line"].fillna("")
