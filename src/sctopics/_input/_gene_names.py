"""Matching of gene identifiers between two tables, and detection of the symbol column."""

import re
from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

import numpy as np
import pandas as pd
from anndata import AnnData

from .._arguments import format_names
from .._core.types import Integers, Mask
from .._store import load_into_memory
from ._names import is_numbered

#: A `var` table, or only its index.
type Genes = pd.DataFrame | pd.Index

_ID_PATTERNS = {
    "Ensembl ids": re.compile(r"(?i)(.*ENS[A-Z]*G|FBgn|WBGene)\d+(\.\d+)?"),
    "Entrez ids": re.compile(r"\d+(\.\d+)?"),
}
#: Names of the symbol column in Cell Ranger, CELLxGENE, BioMart and Monocle.
_SYMBOL_COLUMN = re.compile(r"(?i).*symbols?|(.*gene|feature)(.?short)?.?names?|genes?|names?")
#: A numeric column is compared only under such a name: `n_cells` would match Entrez ids too.
_ENTREZ_COLUMN = re.compile(r"entrez|ncbi|ids?$|gene$", re.IGNORECASE)
#: Assemblies that prefix the names in a multi-genome reference, besides those in var["genome"].
GENOME_PATTERN = (
    r"(?:GRC[hmrz]\d+|hg19|hg38|mm9|mm10|mm39|rn[67]|dm6|danRer1\d|human|mouse)"
    r"(?:[-._](?:20\d\d[-._]A|\d\.\d\.\d|premrna))*"
)
#: R's make.names replaces punctuation by ".", Seurat "_" by "-", and make.unique appends ".1"
#: where anndata appends "-1".
_PUNCTUATION = re.compile(r"[^\w\n]|_")
#: Ensembl's version, make.names' "X" before a digit, and the decimals of an id saved as a float.
_AFFIXES = re.compile(r"^(?:(ENS[A-Z]*G\d+)(?:-\d+)+$|X?(\d+)-0$|X(?=\d))", re.MULTILINE)


class GeneMatches(NamedTuple):
    """Matches between the rows of a query and of a target.

    A code is the index of the first target row with the matched name, or -1 for no match. Rows
    with equal codes are the same gene, so a repeated name gives a repeated code.
    """

    query_codes: Integers
    target_codes: Integers
    #: The identifiers that were compared, "" where missing.
    query_names: pd.Index
    target_names: pd.Index
    #: The target's column that has `target_names`, or None for its index.
    target_column: str | None
    #: Query rows left unmatched because several spellings match equally well.
    is_ambiguous: Mask

    def get_unique_indices(self) -> Integers:
        """Return each query row's target row; -1 if unmatched or repeated on either side."""
        is_repeated = pd.Index(self.query_codes).duplicated(keep=False)
        target_codes = pd.Index(self.target_codes)
        is_repeated |= np.isin(self.query_codes, target_codes[target_codes.duplicated()])
        return np.where(is_repeated, -1, self.query_codes)

    def describe_case_mismatch(self) -> str | None:
        """Return a message if most matches differ in letter case, as between two species."""
        is_matched = self.query_codes >= 0
        query = self.query_names[is_matched]
        target = self.target_names[self.query_codes[is_matched]]
        # The suffixes are compared, because a genome prefix has its own letter case.
        pairs = zip(query, target, strict=True)
        differs = np.array([a[-len(b) :].isupper() != b[-len(a) :].isupper() for a, b in pairs])
        if 2 * differs.sum() <= len(differs):
            return None
        return (
            f"Gene names were matched case-insensitively, such as {query[differs][0]!r} with "
            f"{target[differs][0]!r}. Between species, orthologues with other names are missed."
        )


class _Identifiers(NamedTuple):
    """One column of gene identifiers."""

    column: str | None
    names: list[str]
    #: Without genome prefix, Ensembl version and differences in punctuation.
    normalized: list[str]
    uppercase: list[str]
    name_set: set[str]
    uppercase_set: set[str]
    #: The largest name if the names are row numbers, else None.
    max_row_number: int | None


def match_gene_names(
    query: Genes,
    target: Genes,
    *,
    query_mask: Mask | None = None,
    target_mask: Mask | None = None,
    many_to_one: bool = False,
) -> GeneMatches:
    """Match the genes of `query` to those of `target`.

    Of the indexes and identifier columns, the pair that shares most genes is compared: first
    exactly, then normalised, then case-insensitively. An earlier match takes precedence, since
    `dl` and `Dl` are different genes in Drosophila.

    A genome prefix is ignored unless a side has several. The masks select the genes in use, and
    only those count for that. With `many_to_one`, several spellings in `query` may match one gene.
    """
    query_var, target_var = _to_var(query), _to_var(target)
    if query_var.index.equals(target_var.index):
        names = format_gene_names(query_var.index)
        if _get_max_row_number(names) is None or query_var.equals(target_var):
            codes, index = np.arange(len(names)), pd.Index(names, dtype=object)
            return GeneMatches(codes, codes, index, index, None, np.zeros(len(names), bool))
    pairs = product(
        _collect_identifiers(query_var, query_mask), _collect_identifiers(target_var, target_mask)
    )
    best_pair = max(pairs, key=lambda pair: _score_column_pair(*pair))
    return _match_columns(*best_pair, many_to_one)


def iterate_gene_matches(
    names: pd.Index, var: Genes, mask: Mask | None = None
) -> Iterator[GeneMatches]:
    """Match a list that may mix symbols and ids: yield the matches with each column of `var`.

    Each name is matched at most once, and to the genes in `mask` if a prefix is ambiguous.
    """
    for index in range(1 + len(find_identifier_columns(_to_var(var)))):
        matches = match_gene_names(names, var, target_mask=mask, many_to_one=True)
        is_resolved = (matches.query_codes >= 0) | matches.is_ambiguous
        if index and (not is_resolved.any() or is_numbered(matches.target_names)):
            return
        yield matches
        names = names.where(~is_resolved, "")


def _to_var(genes: Genes) -> pd.DataFrame:
    return pd.DataFrame(index=genes) if isinstance(genes, pd.Index) else load_into_memory(genes)


def format_gene_names(values: pd.Index | pd.Series) -> list[str]:
    """Return stripped strings: "" for a missing value, and "920" for the Entrez id 920.0."""
    return [
        "" if is_missing else str(value).strip().removesuffix(".0" * isinstance(value, float))
        for value, is_missing in zip(values.tolist(), pd.isna(values).tolist(), strict=True)
    ]


def find_identifier_columns(var: pd.DataFrame) -> dict[str, list[str]]:
    """Return the columns of `var` with mostly distinct text or Entrez ids, as strings."""
    columns = {}
    for column, values in load_into_memory(var).items():
        kinds = "OUTiuf" if _ENTREZ_COLUMN.search(str(column)) else "OUT"
        if isinstance(column, str) and values.dtype.kind in kinds:
            names = format_gene_names(values)
            present = [name for name in names if name not in ("", "nan", "NA", "None")]
            if 2 * len(set(present)) > len(present):
                columns[column] = names
    return columns


def _collect_identifiers(var: pd.DataFrame, mask: Mask | None) -> list[_Identifiers]:
    columns = [(None, format_gene_names(var.index)), *find_identifier_columns(var).items()]
    prefix_pattern, identifiers = _compile_prefix_pattern(var), []
    for column, names in columns:
        # One substitution over the joined names is several times faster than one per name.
        text = "\n".join(name.replace("\n", " ") for name in names)
        genomes = _find_genomes(prefix_pattern, names, mask) if prefix_pattern.search(text) else []
        if genomes:
            # An Ensembl id names its species itself, so it is unambiguous without its prefix.
            text = re.sub(rf"{prefix_pattern.pattern}(?=ENS[A-Z]*G\d)", "", text)
        if len(genomes) == 1:
            text = re.sub(rf"(?m)^{re.escape(genomes[0])}[-._]+", "", text)
        text = _AFFIXES.sub(r"\1\2", _PUNCTUATION.sub("-", text))
        normalized, uppercase = (form.split("\n")[: len(names)] for form in (text, text.upper()))
        summary = set(names) - {""}, set(uppercase) - {""}, _get_max_row_number(names)
        identifiers.append(_Identifiers(column, names, normalized, uppercase, *summary))
    return identifiers


def _compile_prefix_pattern(var: pd.DataFrame) -> re.Pattern[str]:
    genomes = set(format_gene_names(var["genome"])) - {""} if "genome" in var else set()
    alternatives = [*map(re.escape, sorted(genomes, key=len, reverse=True)), GENOME_PATTERN]
    return re.compile(rf"(?im)^({'|'.join(alternatives)})[-._]+")


def _find_genomes(pattern: re.Pattern[str], names: list[str], mask: Mask | None) -> list[str]:
    selected = names if mask is None else np.array(names, dtype=object)[mask]
    return sorted(set(pattern.findall("\n".join(selected))))


def _get_max_row_number(names: list[str]) -> int | None:
    """Return the largest name if all are integers too small for Entrez ids, else None."""
    if not all(map(str.isdecimal, names)):
        return None
    largest = max(map(int, names), default=0)
    return largest if largest < 3 * len(names) else None


def _score_column_pair(query: _Identifiers, target: _Identifiers) -> tuple[bool, int, int]:
    """Return a sort key: any matches other than of row numbers, all matches, and exact ones."""
    if _compares_row_numbers_with_ids(query, target):
        return False, -1, -1
    n_exact = len(query.name_set & target.name_set)
    n_shared = max(n_exact, len(query.uppercase_set & target.uppercase_set))
    is_named = query.max_row_number is None and target.max_row_number is None
    return is_named and n_shared > 0, n_shared, n_exact


def _compares_row_numbers_with_ids(query: _Identifiers, target: _Identifiers) -> bool:
    """Test whether one side has row numbers, and over 10% of the other's integers exceed them."""
    for numbered, other in ((query, target), (target, query)):
        if numbered.max_row_number is not None and other.max_row_number is None:
            integers = np.array([float(name) for name in other.uppercase_set if name.isdecimal()])
            return bool((integers > numbered.max_row_number).sum() > 0.1 * len(integers))
    return False


def _match_columns(query: _Identifiers, target: _Identifiers, many_to_one: bool) -> GeneMatches:
    query_names, target_names = (pd.Index(side.names, dtype=object) for side in (query, target))
    query_first, target_first = (_find_first_occurrences(side.names) for side in (query, target))
    codes, is_ambiguous = np.full(len(query_names), -1), np.zeros(len(query_names), bool)
    # Only the first row of each distinct name takes part.
    query_rows = np.unique(query_first[query_names != ""])
    target_rows = np.unique(target_first[target_names != ""])
    if _compares_row_numbers_with_ids(query, target):
        target_rows = target_rows[:0]
    for form in ("names", "normalized", "uppercase"):
        query_keys = pd.Index(getattr(query, form), dtype=object)[query_rows]
        target_keys = pd.Index(getattr(target, form), dtype=object)[target_rows]
        is_unique = ~target_keys.duplicated(keep=False)
        rows = np.append(target_rows[is_unique], -1)[target_keys[is_unique].get_indexer(query_keys)]
        has_candidate = query_keys.isin(target_keys)
        if not many_to_one:
            rows[query_keys.duplicated(keep=False)] = -1
            target_rows = target_rows[~target_keys.isin(query_keys)]
        codes[query_rows], is_ambiguous[query_rows] = rows, has_candidate & (rows < 0)
        query_rows = query_rows[~has_candidate]
    target_codes = np.where(np.isin(target_first, codes), target_first, -1)
    codes, is_ambiguous = codes[query_first], is_ambiguous[query_first]
    return GeneMatches(codes, target_codes, query_names, target_names, target.column, is_ambiguous)


def _find_first_occurrences(names: list[str]) -> Integers:
    """Return, for each name, the index of its first occurrence."""
    first: dict[str, int] = {}
    return np.array([first.setdefault(name, index) for index, name in enumerate(names)], np.intp)


def explain_name_mismatch(query: Genes, target: Genes, query_label: str, target_label: str) -> str:
    """Return example names and a remedy, for when `match_gene_names` finds too few matches."""
    tables = _to_var(query), _to_var(target)
    examples = (
        f"Genes are named like {format_names(tables[0].index[:3])} in {query_label}, and like "
        f"{format_names(tables[1].index[:3])} in {target_label}."
    )
    kinds = set()
    for var in tables:
        names = format_gene_names(var.index)
        if len(genomes := _find_genomes(_compile_prefix_pattern(var), names, None)) > 1:
            return (
                f"{examples} With the prefixes of several genomes ({format_names(genomes)}), a "
                "name without a prefix is ambiguous. Subset the genes to one genome, or add the "
                "prefix."
            )
        kinds.add(_classify_identifiers(names))
    if len(kinds) > 1:
        return (
            f"{examples} One side has {' and the other '.join(sorted(kinds))}. Add the same kind "
            "of identifier as a column of var."
        )
    return f"{examples} If the species differ, rename the genes to their orthologues."


def _classify_identifiers(names: list[str]) -> str:
    if _get_max_row_number(names) is not None:
        return "row numbers"
    for kind, pattern in _ID_PATTERNS.items():
        if 2 * sum(map(bool, map(pattern.fullmatch, names))) > len(names):
            return kind
    return "symbols"


def find_symbol_column(adata: AnnData) -> str | None:
    """Return the column of `var` with gene symbols if `var_names` are ids, else None."""
    if _classify_identifiers(format_gene_names(adata.var_names)) != "symbols":
        for column, names in find_identifier_columns(adata.var).items():
            if _SYMBOL_COLUMN.fullmatch(column) and _classify_identifiers(names) == "symbols":
                return column
    return None
