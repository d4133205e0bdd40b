"""The tables that differential expression stores."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from .._core.expression.analysis import DEInput, DEResult
from .._core.expression.contrasts import LEAST_EXTREME, NULL
from .._core.expression.result_columns import ContrastColumns
from .._core.types import Integers, Mask

_COLUMN_ORDER = (
    "lfc", "z", "lfsr", "svalue", "lfc_mle", "lfc_unshrunk", "lower", "upper", "neg_log10_pvalue",
)  # fmt: skip
_UNDEFINED_FOR_REFERENCE = ("z", "lfsr", "svalue", "neg_log10_pvalue")
_DIAGNOSTICS = ("effective_draws", "moves", "dispersion", "degrees_of_freedom")
#: Why a row was not tested.
_NOTES = {
    "tested": "",
    "empty gene": "the gene has no counts",
    "empty topic": "the topic has no counts in these cells",
    "lost": "the topic is not found again when genes are held out",
    "lost in fold": "the topic is not found again without this gene's fold",
    "lost reference": "the reference is not found again without this gene's fold",
    "reference": "the topic is the reference",
}
_NOTE_CODES = {name: code for code, name in enumerate(_NOTES)}


class _TableLayout(NamedTuple):
    """The indices of the non-empty topics and genes, among all `ids` and `n_genes`."""

    topics: Integers
    genes: Integers
    ids: list[str]
    n_genes: int

    def expand_genes(self, values: np.ndarray) -> np.ndarray:
        expanded = np.zeros(self.n_genes)
        expanded[self.genes] = values
        return expanded

    def flatten(self, values: np.ndarray, fill: Any) -> np.ndarray:
        """Flatten genes x topics `values` by topic, with `fill` for empty genes and topics."""
        expanded = np.full((len(self.ids), self.n_genes), fill, values.dtype)
        for topic, column in zip(self.topics, values.T, strict=True):
            expanded[topic, self.genes] = column
        return expanded.ravel()


def build_tables(
    result: DEResult, de_input: DEInput, gene_names: pd.Index, ids: list[str], main_contrast: str
) -> dict[str, Any]:
    """Return the tables. That of `main_contrast` has the columns that all contrasts share."""
    estimates, genes, contrasts = result.estimates, _to_categorical(gene_names), {}
    layout = _TableLayout(de_input.topics, estimates.genes, ids, len(genes))
    nonempty_ids = [ids[topic] for topic in de_input.topics]
    while result.contrasts:
        contrast, columns = result.contrasts.popitem()
        name = {LEAST_EXTREME: "least_extreme", NULL: "null"}.get(contrast, "topic")
        table = _build_contrast_table(columns, contrast, estimates.is_lost, layout)
        contrasts[name] = {"table": table}
        if columns.priors:
            contrasts[name]["prior"] = _build_prior_table(columns, nonempty_ids)

    tables: dict[str, Any] = contrasts.pop(main_contrast) | {"contrasts": contrasts}
    main_table = {
        "gene": pd.Categorical.from_codes(np.tile(genes.codes, len(ids)), dtype=genes.dtype),
        "topic": _to_categorical(ids).repeat(len(genes)),
        **tables["table"],
        "rate": layout.flatten(estimates.rates, 0),
        "null_rate": np.tile(layout.expand_genes(estimates.null_rates), len(ids)),
    }
    main_table["note"] = main_table.pop("note")
    tables["table"] = pd.DataFrame(main_table, copy=False)
    notes = np.full(len(ids), _NOTES["empty topic"], dtype=object)
    notes[de_input.topics] = np.where(estimates.is_lost.all(axis=0), _NOTES["lost"], "")
    tables["notes"] = pd.DataFrame({"topic": _to_categorical(ids), "note": notes})
    diagnostics = {"gene": genes} | dict.fromkeys(_DIAGNOSTICS, 0.0)
    diagnostics |= {name: layout.expand_genes(x) for name, x in estimates.diagnostics.items()}
    tables["diagnostics"] = pd.DataFrame(diagnostics).astype({"moves": np.int32})
    if de_input.fitted is not None:
        held_out = {"agreement": result.agreement, "shift": estimates.shifts}
        tables["held_out"] = pd.DataFrame({"topic": _to_categorical(nonempty_ids), **held_out})
    return tables


def _build_contrast_table(
    columns: ContrastColumns, contrast: int, is_lost: Mask, layout: _TableLayout
) -> pd.DataFrame:
    topics, ids = layout.topics, layout.ids
    versus = np.where(columns.versus == NULL, len(ids), topics[columns.versus])
    versus = layout.flatten(versus, topics[contrast] if contrast >= 0 else len(ids))
    table = {"versus": _to_categorical([*ids, "null"])[versus]}
    for name in filter(columns.values.__contains__, _COLUMN_ORDER):
        table[name] = layout.flatten(columns.values[name], name in ("lfsr", "svalue"))

    reasons = np.where(is_lost.all(axis=0), _NOTE_CODES["lost"], _NOTE_CODES["lost in fold"])
    notes = np.where(is_lost, reasons, _NOTE_CODES["lost reference"]) * ~columns.is_tested
    notes = layout.flatten(notes.astype(np.int8), _NOTE_CODES["empty gene"]).reshape(len(ids), -1)
    notes[np.setdiff1d(np.arange(len(ids)), topics)] = _NOTE_CODES["empty topic"]
    if contrast >= 0:
        notes[topics[contrast]] = _NOTE_CODES["reference"]
        for name in filter(table.__contains__, _UNDEFINED_FOR_REFERENCE):
            table[name].reshape(notes.shape)[topics[contrast]] = np.nan
    table["note"] = _to_categorical(list(_NOTES.values()))[notes.ravel()]
    return pd.DataFrame(table, copy=False)


def _build_prior_table(columns: ContrastColumns, ids: list[str]) -> pd.DataFrame:
    names = ["all" if topic is None else ids[topic] for topic, _ in columns.priors]
    priors = columns.priors.values()
    n_components = [len(prior.sd) for prior in priors]
    table = pd.DataFrame({"topic": _to_categorical(names).repeat(n_components)})
    table["sd"] = np.concatenate([prior.sd for prior in priors])
    table["weight"] = np.concatenate([prior.weight for prior in priors])
    return table.assign(raised=np.repeat([raised for _, raised in columns.priors], n_components))


def _to_categorical(names: object) -> pd.Categorical:
    """Return categories in order of appearance, of a dtype that every anndata version writes."""
    codes, categories = pd.factorize(np.asarray(names, dtype=object))
    return pd.Categorical.from_codes(codes, pd.Index(categories, dtype=object))
