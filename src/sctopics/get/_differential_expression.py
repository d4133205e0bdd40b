"""Reading the table of differential expression."""

from collections.abc import Iterable
from typing import Final, Literal, NamedTuple, get_args

import numpy as np
import pandas as pd
from anndata import AnnData

from .._arguments import check_choice, check_number, format_names, repeat_warnings
from .._core.types import Integers
from .._docstrings import fill_docstring
from .._store import Fit, StoredResult, get_gene_labels, resolve_result

Contrast = Literal["least_extreme", "null", "topic"]
_RESULT_KIND: Final = "tl.differential_expression"
#: The default significance thresholds: the maximum lfsr or, without shrinkage, the minimum |z|.
MAX_SIGNIFICANT_LFSR, _MIN_SIGNIFICANT_Z = 0.05, 2.0


class StoredDEResult(NamedTuple):
    """One contrast of a current result, for the current genes."""

    #: Sorted by topic label, then by gene. The index is the gene's in var, or raw.var if `use_raw`.
    table: pd.DataFrame
    fit: Fit
    contrast: str
    use_raw: bool
    #: The label of the topic that the contrast compares with, if there is one.
    reference: str | None
    #: Why a topic was not tested, by its label.
    untested_reasons: dict[str, str]


def read_untested_reasons(result: StoredResult) -> dict[str, str]:
    """Return the reason for each untested topic, by label."""
    if "notes" not in result.entry:
        return {}
    notes = zip(result.fit.labels, result.entry["notes"]["note"], strict=True)
    return {label: note for label, note in notes if note}


def read_de_table(
    adata: AnnData,
    topic: str | Iterable[str] | None,
    key: str,
    de_key: str | None,
    contrast: Contrast | None = None,
    *,
    prefer_null: bool = False,
) -> StoredDEResult:
    """Return the rows of `topic`. Raise ValueError if the result is missing or outdated.

    `contrast` defaults to the test's. With `prefer_null`, the null contrast replaces the least
    extreme one as the default, if both are stored. Stored warnings are raised again.
    """
    check_choice("contrast", contrast, (*get_args(Contrast), None))
    result = resolve_result(adata, _RESULT_KIND, key=key, name=de_key)
    fit, params, stored = result.fit, result.entry["params"], result.entry["table"]
    default, others, raw = params["contrast"], result.entry.get("contrasts", {}), params["use_raw"]
    use_null = prefer_null and default == "least_extreme" and "null" in others
    contrast = contrast or ("null" if use_null else default)
    if contrast != default and contrast not in others:
        remedy = " with a reference" if contrast == "topic" else ""
        raise ValueError(
            f"adata.uns[{result.name!r}] does not hold the contrast {contrast!r}, only "
            f"{format_names([default, *others])}. Run {_RESULT_KIND} again{remedy}."
        )
    tested_names = _read_tested_names(result)
    if contrast != default:
        stored = pd.DataFrame({**stored, **others[contrast]["table"]}, copy=False)
    topics = np.array(fit.get_topic_indices(topic))
    gene_indices, rows = _find_genes(adata, result, tested_names, raw=raw)

    table = stored.take((topics[:, None] * len(tested_names) + rows).ravel())
    table.index = pd.Index(np.tile(gene_indices, len(topics)))
    table["gene"] = get_gene_labels(adata, None, raw=raw).to_numpy(dtype=object)[table.index]
    table["topic"] = pd.Categorical.from_codes(
        np.repeat(np.arange(len(topics)), len(rows)), [fit.labels[k] for k in topics]
    )
    labels = dict(zip(fit.ids, fit.labels, strict=True))
    versus = table["versus"].cat.remove_unused_categories()
    table["versus"] = versus.cat.rename_categories(lambda name: labels.get(name, name))
    if "note" in table:
        # The type of text that a file gives back depends on the version of pandas.
        table["note"] = table["note"].cat.rename_categories(str)
    reference = labels[params["reference"]] if contrast == "topic" else None
    repeat_warnings(params)
    return StoredDEResult(table, fit, contrast, bool(raw), reference, read_untested_reasons(result))


def mask_significant(table: pd.DataFrame) -> pd.Series:
    """Return the mask of the significant rows."""
    if "lfsr" in table:
        return table["lfsr"] < MAX_SIGNIFICANT_LFSR
    return table["z"].abs() > _MIN_SIGNIFICANT_Z


def describe_threshold(table: pd.DataFrame) -> str:
    """Return the rule of `mask_significant` as text."""
    if "lfsr" in table:
        return f"lfsr under {MAX_SIGNIFICANT_LFSR}"
    return f"z over {_MIN_SIGNIFICANT_Z:g}"


def _read_tested_names(result: StoredResult) -> pd.Series:
    """Return the genes of each topic's rows. Raise if the rows cannot be read by position."""
    table, ids = result.entry["table"], result.fit.ids
    names, codes = table["gene"].iloc[: len(table) // len(ids)], pd.factorize(table["gene"])[0]
    if not (
        names.tolist() == result.entry.get("diagnostics", {"gene": names})["gene"].tolist()
        and np.array_equal(codes, np.tile(codes[: len(names)], len(ids)))
        and table["topic"].iloc[:: len(names)].tolist() == ids
    ):
        raise ValueError(
            f"The rows of adata.uns[{result.name!r}]['table'] were filtered or reordered. Run "
            f"{_RESULT_KIND} again, and filter the table that get.differential_expression returns."
        )
    return names


def _find_genes(
    adata: AnnData, result: StoredResult, tested_names: pd.Series, *, raw: bool
) -> tuple[Integers, Integers]:
    """Return the tested genes' current indices, and their rows in the stored table."""
    if "row" in result.gene_fields:
        # Names can repeat or change, so each gene stores the index of its row.
        rows = np.asarray(result.gene_fields["row"], dtype=np.float64)
        indices = np.flatnonzero((rows >= 0) & (rows < len(tested_names)))
        return indices, rows[indices].astype(np.intp)
    container = adata.raw if raw else adata
    names = pd.Index([]) if container is None else container.var_names
    indices = np.flatnonzero(names.isin(tested_names))
    if list(names[indices]) != tested_names.tolist():
        attribute = "adata.raw" if raw else "adata.var"
        raise ValueError(
            f"{attribute} no longer holds the genes that adata.uns[{result.name!r}] was computed "
            f"for. Run {_RESULT_KIND} again."
        )
    return indices, np.arange(len(tested_names))


@fill_docstring
def differential_expression(
    adata: AnnData,
    topic: str | Iterable[str] | None = None,
    *,
    key: str = "topics",
    de_key: str | None = None,
    contrast: Contrast | None = None,
    gene_symbols: str | None = None,
    max_lfsr: float | None = None,
    max_svalue: float | None = None,
    max_pvalue: float | None = None,
    min_lfc: float | None = None,
    max_lfc: float | None = None,
) -> pd.DataFrame:
    """Return the results of :func:`sctopics.tl.differential_expression` as a tidy table.

    Parameters
    ----------
    $adata.result
    topic
        The id or label of one topic, or several. By default, all.
    $key, $de_key
    contrast
        ``"least_extreme"`` for the genes that are specific to a topic, ``"null"`` for
        all that it raises or lowers, or ``"topic"`` if the test had a reference. By default, the
        one that the test was asked for.
    gene_symbols
        A column of ``var`` to add to the table, after ``gene``.
    max_lfsr, max_svalue
        Keep the rows whose ``lfsr`` or ``svalue`` is below this. They need shrinkage.
    max_pvalue
        Keep the rows whose p-value is below this. P-values are not adjusted.
    min_lfc, max_lfc
        Keep the rows whose ``lfc`` is above or below this.

    $returns.table
        One row per topic and gene, sorted by topic and decreasing ``z``. ``topic`` and
        ``versus`` have the current labels. :func:`sctopics.tl.differential_expression`
        describes the columns. ``note`` says why a row was not tested, and is otherwise empty.
        Genes that were dropped since are left out.

    $examples.groups
    >>> st.tl.differential_expression(adata)
    >>> up = st.get.differential_expression(adata, "CD19+ B", max_lfsr=0.01, min_lfc=1)
    >>> "CD79A" in set(up["gene"])
    True
    """
    stored = read_de_table(adata, topic, key=key, de_key=de_key, contrast=contrast)
    table = stored.table
    is_kept = np.ones(len(table), dtype=bool)
    for column, limit in (("lfsr", max_lfsr), ("svalue", max_svalue)):
        if limit is not None:
            if column not in table:
                raise ValueError(
                    f"This result was not shrunk, so it has no {column}. Use max_pvalue, or run "
                    f"{_RESULT_KIND} with shrink='ash'."
                )
            limit = check_number(f"max_{column}", limit, high=1, closed=True)
            is_kept &= table[column].to_numpy() < limit
    if max_pvalue is not None:
        limit = check_number("max_pvalue", max_pvalue, high=1, closed=True)
        with np.errstate(divide="ignore"):
            is_kept &= table["neg_log10_pvalue"].to_numpy() > -np.log10(limit)
    for name, limit, compare in (("min_lfc", min_lfc, np.greater), ("max_lfc", max_lfc, np.less)):
        if limit is not None:
            limit = check_number(name, limit, low=-np.inf, closed=True)
            is_kept &= compare(table["lfc"].to_numpy(), limit)
    table = table[is_kept]
    table = table.iloc[np.lexsort((-table["z"].to_numpy(), table["topic"].cat.codes.to_numpy()))]

    if gene_symbols is not None:
        symbols = get_gene_labels(adata, gene_symbols, raw=stored.use_raw)
        column = f"{gene_symbols}_symbol" if gene_symbols in table else gene_symbols
        table.insert(1, column, symbols.to_numpy(dtype=object)[table.index])
    return table.reset_index(drop=True)
