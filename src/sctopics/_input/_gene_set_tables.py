"""Conversion of gene sets, from a mapping, DataFrame or file, to one long table."""

import re
from collections.abc import Iterable, Mapping
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from .._arguments import format_names, warn_user
from ._gene_names import Genes, format_gene_names, iterate_gene_matches
from ._text_tables import read_text_lines, read_text_table

type GeneSets = Mapping[str, Iterable[str]] | pd.DataFrame | str | PathLike[str]

_ACCEPTED_FORMATS = (
    "gene_sets accepts a dict of gene lists; a GMT file (tab-separated, one set per line: name, "
    "description, genes); a table with the columns 'source', 'target' and optionally 'weight' or "
    "'mor'; or a table with one column per set, headed by its name. A table is a DataFrame, a "
    ".csv file or a tab-separated file."
)
_UNSUPPORTED_SUFFIXES = {".xlsx", ".xls", ".ods", ".json", ".xml", ".rds", ".rdata", ".parquet"}
#: Placeholders, URLs and phrases. Any other description is read as a gene, and matches none.
_DESCRIPTION = re.compile(r"\W*|n/?a|nan|none|null|https?:.*|.*[^,]\s.*", re.IGNORECASE)
_GENE_COLUMN = re.compile(r"(gene|target|marker)s?|(gene.?)?(symbol|id)s?", re.IGNORECASE)
#: Enrichr's "GENE,weight".
_WEIGHTED_GENE = r"^([^,]+?)\s*,\s*([-+]?[\d.]+(?:[eE][-+]?\d+)?)$"


def read_gene_sets(gene_sets: GeneSets, var: Genes) -> pd.DataFrame:
    """Return a table of unique ``source``, ``target`` pairs with their non-zero ``weight``.

    The genes in `var` determine whether a table has its sets in rows or in columns.
    """
    if isinstance(gene_sets, str | PathLike):
        table = _read_file(Path(gene_sets).expanduser(), var)
    elif isinstance(gene_sets, pd.DataFrame):
        table = _convert_table(gene_sets, var, "The DataFrame gene_sets")
    elif isinstance(gene_sets, Mapping | pd.Series):
        table = _convert_mapping(gene_sets)
    else:
        raise TypeError(f"Got gene_sets of type {type(gene_sets).__name__}. {_ACCEPTED_FORMATS}")
    names = {column: format_gene_names(table[column]) for column in ("source", "target")}
    table = table.assign(**names).astype(object).query("source != '' and target != ''")
    # Spreadsheets write a decimal comma in many locales.
    weights = pd.to_numeric(table["weight"].astype(str).str.replace(",", "."), errors="coerce")
    if len(invalid := table[~np.isfinite(weights.astype(float))]):
        source, target, weight = invalid.iloc[0]
        raise ValueError(
            f"Weights in gene_sets must be finite numbers, got {weight!r} for {target!r} in the "
            f"set {source!r}. Sets cannot be nested: give lists of genes, or dicts of weights."
        )
    table = table.assign(weight=weights.astype(float)).query("weight != 0")
    if table.empty:
        raise ValueError(f"gene_sets has no set with any gene. {_ACCEPTED_FORMATS}")
    return table.drop_duplicates(["source", "target"], ignore_index=True)


def _convert_mapping(gene_sets: Mapping[Any, Any] | pd.Series) -> pd.DataFrame:
    members = [(name, list(_iterate_members(name, genes))) for name, genes in gene_sets.items()]
    rows = [(name, *member) for name, set_members in members for member in set_members]
    if rows and (empty_sets := [name for name, set_members in members if not set_members]):
        warn_user(f"The gene sets {format_names(empty_sets)} are empty, and are excluded.")
    return pd.DataFrame(rows, columns=["source", "target", "weight"], dtype=object)


def _iterate_members(name: object, genes: Any) -> Iterable[tuple[object, object]]:
    """Return the (gene, weight) pairs of the set `name`."""
    # A float Series with a default index holds Entrez ids, not weights.
    is_weighted = isinstance(genes, pd.Series) and genes.dtype.kind == "f"
    if isinstance(genes, Mapping) or (is_weighted and not isinstance(genes.index, pd.RangeIndex)):
        return genes.items()
    if isinstance(genes, str | bytes) or not isinstance(genes, Iterable):
        raise ValueError(f"gene_sets[{name!r}] must be a list of genes, got {genes!r}.")
    return (
        (match[1], match[2])
        if isinstance(gene, str) and "," in gene and (match := re.match(_WEIGHTED_GENE, gene))
        else (gene, 1.0)
        for gene in genes
    )


def _convert_table(table: pd.DataFrame, var: Genes, origin: str) -> pd.DataFrame:
    """Convert a long table or one with a column per set. `origin` names it in errors."""
    long_table = table.rename(columns=lambda name: str(name).lower())
    if {"source", "target"} <= set(long_table.columns):
        weights = long_table.get("weight", long_table.get("mor", 1.0))
        if {"weight", "mor"} <= set(long_table.columns):
            # The mode of regulation has the sign, which the weight may or may not repeat.
            is_repressed = long_table["mor"].astype(str).str.startswith("-")
            weights = is_repressed.map({True: "-", False: ""}) + weights.astype(str).str.lstrip("-")
        return long_table[["source", "target"]].assign(weight=weights)
    # "NA" is R's padding of the shorter columns. An unnamed first column holds row numbers.
    gene_sets = {
        str(name): [gene for gene in format_gene_names(column) if gene not in ("", "NA")]
        for name, column in table.items()
        if name != "Unnamed: 0"
    }
    if not all(map(str.isdecimal, map(str, table.index))):
        problem: str | None = "its rows have names, or more fields than its header"
    else:
        problem = _find_column_layout_problem(gene_sets, var)
    if problem:
        raise ValueError(
            f"{origin} has the columns {format_names(table.columns)}, without 'source' and "
            f"'target', and does not have one column per set: {problem}. {_ACCEPTED_FORMATS}"
        )
    return _convert_mapping(gene_sets)


def _find_column_layout_problem(columns: dict[str, list[str]], var: Genes) -> str | None:
    """Return the evidence that `columns` are not gene sets under their names, or None."""
    for name, values in columns.items():
        if name.startswith("Unnamed: "):
            return "a column has no name in the first line"
        if 1 < len(values) >= 1.5 * len(set(values)):
            return f"the values of the column {name!r} repeat"
        is_numeric = all(re.fullmatch(r"[-+\d.,e]+", value) for value in values)
        if is_numeric and not all(value.removesuffix(".0").isdecimal() for value in values):
            return f"the column {name!r} has numbers other than Entrez ids"
    if len(columns) > 1 and (names := [*filter(_GENE_COLUMN.fullmatch, columns)]):
        return f"{names[0]!r} names a column of genes, not a set"
    first, *others = [*columns.values()] or [[]]
    other_genes = [gene for genes in others for gene in genes]
    in_header, in_first, in_others = _compute_match_rates([[*columns], first, other_genes], var)
    if in_header > 0.5:
        return "its column names are genes (if sets are named after genes, use a dict or GMT file)"
    if first and not in_first and (in_others > 0.5 or in_others * len(first) >= 5):
        return "its first column has none of adata's genes, although the others do"
    return None


def _compute_match_rates(groups: list[list[str]], var: Genes) -> list[float]:
    """Return the fraction of each group's fields that name a gene in `var`."""
    names = [field.partition(",")[0] for fields in groups for field in fields]
    matches = iterate_gene_matches(pd.Index(names, dtype=object), var)
    is_matched = np.any([match.query_codes >= 0 for match in matches], axis=0)
    bounds = np.cumsum([len(fields) for fields in groups])[:-1]
    return [part.sum() / max(len(part), 1) for part in np.split(is_matched, bounds)]


def _read_file(path: Path, var: Genes) -> pd.DataFrame:
    suffixes = {suffix.lower() for suffix in path.suffixes[-2:]}
    if unsupported := suffixes & _UNSUPPORTED_SUFFIXES:
        raise ValueError(
            f"{path} has the unsupported format {min(unsupported)}. {_ACCEPTED_FORMATS}"
        )
    if ".gmx" in suffixes:
        # GMX is GMT transposed.
        table = read_text_table(path, separator="\t", header=None)
        return _convert_gmt({f"Column {i + 1} of {path}": [*table[i]] for i in table.columns})
    lines = _read_gmt_lines(path)
    # Enrichr names its GMT files .txt.
    if ".gmt" in suffixes or _has_set_per_line([*lines.values()], var):
        return _convert_gmt(lines)
    # pandas cannot infer the separator of a table that has only one column.
    is_csv = any(len(fields) == 1 and {",", ";"} & set(fields[0]) for fields in lines.values())
    return _convert_table(read_text_table(path, separator=None if is_csv else "\t"), var, str(path))


def _read_gmt_lines(path: Path) -> dict[str, list[str]]:
    """Return the fields of each line that is neither empty nor a comment, by its location."""
    # Lines differ in length, so pandas reads each as one field. GMT has no quoting, but
    # spreadsheets and R enclose whole fields in quotes.
    rows = read_text_lines(path).str.split("\t")
    lines = {
        f"Line {number} of {path}": [_unquote_field(field.strip()) for field in fields]
        for number, fields in enumerate(rows, 1)
    }
    return {key: fields for key, fields in lines.items() if any(fields) and fields[0][:1] != "#"}


def _unquote_field(field: str) -> str:
    return field[1:-1].replace('""', '"') if field[:1] == field[-1:] == '"' else field


def _has_set_per_line(lines: list[list[str]], var: Genes) -> bool:
    """Test whether tab-separated `lines` are GMT, as opposed to a table with a header."""
    if not lines or {"source", "target"} <= {field.lower() for field in lines[0]}:
        return False
    if all(len(fields) > 2 and _DESCRIPTION.fullmatch(fields[1]) for fields in lines):
        return True
    first_line, first_column = [*filter(None, lines[0][1:])], [fields[0] for fields in lines[1:]]
    in_first_line, in_first_column = _compute_match_rates([first_line, first_column], var)
    return in_first_line > 2 * in_first_column


def _convert_gmt(records: dict[str, list[str]]) -> pd.DataFrame:
    """Convert records of a name, an optional description and genes, keyed by their location."""
    gene_sets: dict[str, list[str]] = {}
    for location, (name, *fields) in records.items():
        if not name or not fields:
            raise ValueError(
                f"{location} has no {'tabs' if name else 'name'}: {(name or fields[0])[:60]!r}. "
                f"{_ACCEPTED_FORMATS}"
            )
        description, genes = fields[0], [field for field in fields[1:] if field not in ("", "NA")]
        if description not in (name, str(len(genes))) and not _DESCRIPTION.fullmatch(description):
            genes.append(description)
        if set(gene_sets.setdefault(name, genes)) != set(genes):
            raise ValueError(
                f"{location} gives a second set the name {name!r}. Rename one. {_ACCEPTED_FORMATS}"
            )
    return _convert_mapping(gene_sets)
