"""Programs, which are topics without cells: from a fit, a result of `get.programs` or a table."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from .._arguments import format_names
from .._core.evaluate.program_tables import impute_unknown_values
from .._core.types import Floats, Mask
from ._columns import check_anndata, load_into_memory
from ._fit import Fit, Posterior, UnmergedTopics
from ._kinds import DEFAULT_KEY, FORMAT, list_fit_keys, read_entry
from ._layout import read_fit, read_fit_id
from ._topics import build_merge_matrix, create_labelled_topics
from ._writing import to_builtin, to_serializable

_UNS_KEY = "programs"
#: The parameters that describe a fit's model, rather than its run or cells.
_MODEL_PARAMS = ("estimator", "sparsity", "shrinkage", "batch_key")


class Programs(NamedTuple):
    """Topics over named genes."""

    #: Indexed by gene name. Its columns may hold other identifiers.
    var: pd.DataFrame
    #: Has a row for each gene of `var`, and possibly no cells.
    fit: Fit
    id: str
    #: The values of a DataFrame, whose units are unknown and whose NaN are imputed in `fit`.
    raw_values: Floats | None = None

    @property
    def is_observed(self) -> Mask:
        """The mask of genes in which the fitted cells had counts."""
        mask = self.fit.gene_mask & self.fit.require_gene_probabilities().any(axis=1)
        if (posterior := self.fit.posterior) is not None:
            # For a gene with no counts LDA has only its prior, which favours the smallest topic.
            mask &= (posterior.gene_concentrations - posterior.eta[:, None]).sum(axis=1) > 1e-3
        return mask

    def to_frame(self) -> pd.DataFrame:
        """Return the probabilities of the observed genes, with the topics' labels as columns."""
        table = pd.DataFrame(self.fit.require_gene_probabilities(), self.var.index, self.fit.labels)
        return table[self.is_observed]


def read_programs(
    reference: object,
    key: str = DEFAULT_KEY,
    name: str = "reference",
    count_gene_matches: Callable[[pd.Index], int] = len,
) -> Programs:
    """Read a fitted AnnData, a result of `get.programs`, or a table of genes and programs.

    `name` is the argument's name in errors. A table's gene axis is the one with the higher
    `count_gene_matches` of its labels, or the longer one in a tie.
    """
    if isinstance(reference, pd.DataFrame):
        rows, columns = ((count_gene_matches(axis), len(axis)) for axis in reference.axes)
        return _read_table(reference.T if columns > rows else reference, name)
    if hasattr(reference, "mod"):
        check_anndata(reference)
    if not isinstance(reference, AnnData):
        raise TypeError(
            f"{name} must be an AnnData with a fit, a result of get.programs, or a DataFrame of "
            f"genes and programs, not {type(reference).__name__}."
        )
    entry = read_entry(reference, _UNS_KEY, "programs")
    if entry is not None and key not in list_fit_keys(reference):
        return _read_programs_adata(reference, entry, name)
    fit = read_fit(reference, key)
    fit.require_gene_probabilities()
    params = {name: fit.params[name] for name in _MODEL_PARAMS if name in fit.params}
    gene_fields = {name: values for name, values in fit.gene_fields.items() if name == "weight"}
    fit = replace(fit, params=params, cell_fields={}, gene_fields=gene_fields)
    return Programs(load_into_memory(reference.var), fit, read_fit_id(reference, key))


def build_programs_adata(programs: Programs, names: pd.Index) -> AnnData:
    """Return the topics x genes AnnData, which holds nothing about any cell or batch."""
    fit, is_observed, gene_mask = programs.fit, programs.is_observed, programs.fit.gene_mask
    topics = fit.topics.drop(columns="label").set_axis(pd.Index(fit.labels, dtype=object))
    fields = {name: values[gene_mask] for name, values in fit.gene_fields.items()}
    entry = {"format": FORMAT, "kind": "programs", "id": programs.id, "params": fit.params}
    entry["gene_fields"], varm = list(fields), {}
    if fit.topic_scales is not None:
        topics["scale"] = fit.topic_scales
    ids, _, unmerged_genes = fit.unmerged or (fit.ids, None, fit.require_gene_probabilities())
    entry["fitted"] = ids
    if fit.unmerged is not None:
        varm["unmerged"] = unmerged_genes[gene_mask].astype(np.float32)
    if fit.posterior is not None:
        # The probabilities are posterior means, so each topic's sum restores the parameters.
        parameter_sums = fit.posterior.gene_concentrations[is_observed].sum(axis=0)
        entry["sums"] = parameter_sums / unmerged_genes[is_observed].sum(axis=0)
        entry["alpha"], fields["eta"] = fit.posterior.alpha, fit.posterior.eta[gene_mask]
        fields["has_counts"] = is_observed[gene_mask]
    return AnnData(
        np.ascontiguousarray(fit.require_gene_probabilities()[gene_mask].T, dtype=np.float32),
        obs=to_serializable(topics),
        var=pd.DataFrame(fields, pd.Index(names[gene_mask].to_numpy(dtype=object), dtype=object)),
        varm=varm,
        uns={_UNS_KEY: to_serializable(entry)},
    )


def _read_programs_adata(adata: AnnData, entry: Mapping[str, Any], name: str) -> Programs:
    """Read a result of `get.programs`, which may have been subset by topic or gene."""
    obs, var, values = map(load_into_memory, (adata.obs, adata.var, adata.X))
    values = values.toarray() if sparse.issparse(values) else np.asarray(values)
    id_parts = set("+".join(entry["fitted"]).split("+"))
    ids = obs["id"].astype(str).tolist() if "id" in obs and values.ndim == 2 else [""]
    if len(set(ids)) < len(ids) or not set("+".join(ids).split("+")) <= id_parts:
        raise ValueError(
            f"{name} is no longer the topics x genes table that get.programs made, as after "
            "transposing or concat. Pass its values as a DataFrame of genes x programs."
        )
    genes = _check_values(pd.DataFrame(values.T, var.index, obs.index), name, allow_nan=False)
    topics = obs.drop(columns="scale", errors="ignore").reset_index(drop=True)
    topics = topics.astype({"colour": object}).assign(id=ids)
    topics.insert(1, "label", obs.index.astype(str).tolist())

    unmerged_ids, unmerged_genes, unmerged, posterior = list(entry["fitted"]), genes, None, None
    if "unmerged" in adata.varm:
        columns = np.flatnonzero(build_merge_matrix(unmerged_ids, ids).any(axis=1))
        unmerged_ids = [unmerged_ids[column] for column in columns]
        unmerged_genes = load_into_memory(adata.varm["unmerged"])[:, columns].astype(np.float64)
        unmerged = UnmergedTopics(unmerged_ids, unmerged_genes[:0], unmerged_genes)
    else:
        columns = pd.Index(unmerged_ids).get_indexer(ids)
    if "alpha" in entry:
        alpha, parameters = entry["alpha"][columns], unmerged_genes * entry["sums"][columns]
        # Rounding must not raise a gene without counts above its prior.
        eta = np.where(var["has_counts"], var["eta"], parameters.max(axis=1))
        posterior = Posterior(alpha, eta, unmerged_genes[:0], parameters, np.nan)
    fit = replace(
        _build_fit_without_cells(genes, topics),
        origin="fitted",
        params=to_builtin(entry["params"]),
        topic_scales=obs["scale"].to_numpy() if "scale" in obs else None,
        posterior=posterior,
        unmerged=unmerged,
        gene_fields={field: var[field].to_numpy() for field in entry["gene_fields"]},
    )
    return Programs(var, fit, str(entry["id"]))


def _read_table(table: pd.DataFrame, name: str) -> Programs:
    if isinstance(table.index, pd.RangeIndex):
        raise ValueError(
            f"The genes of {name} are numbered, but must be named. Read its file "
            "with index_col=0, or use set_index on the column of names."
        )
    table = table.dropna(how="all")
    values = _check_values(table, name, allow_nan=True)
    topics = create_labelled_topics(table.columns)
    fit = _build_fit_without_cells(impute_unknown_values(values), topics)
    return Programs(pd.DataFrame(index=table.index.astype(str)), fit, fit.compute_id(), values)


def _check_values(table: pd.DataFrame, name: str, *, allow_nan: bool) -> Floats:
    """Return the values of a genes x programs table, or raise if they cannot be expression."""
    try:
        values = np.array(table.to_numpy(dtype=np.float64, na_value=np.nan), order="C")
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must hold numbers only: {error}.") from error
    if values.size == 0:
        raise ValueError(f"{name} has no values: its shape is {table.shape}.")
    if (is_invalid := (np.isinf(values) if allow_nan else ~np.isfinite(values)).any(axis=1)).any():
        raise ValueError(
            f"{name} has non-finite values for the genes "
            f"{format_names(table.index[is_invalid], 3)}. Drop those genes, or pass a DataFrame "
            "with NaN for each unknown value."
        )
    if (values < 0).any():
        raise ValueError(
            f"{name} has negative values, as z-scores such as cNMF's gene_spectra_score do. "
            "Pass the programs' expression instead, such as gene_spectra_tpm."
        )
    if (is_empty := ~(values > 0).any(axis=0)).any():
        raise ValueError(
            f"The programs {format_names(table.columns[is_empty])} are all 0 or NaN. Drop them."
        )
    return values


def _build_fit_without_cells(genes: Floats, topics: pd.DataFrame) -> Fit:
    return Fit(
        proportions=genes[:0],
        gene_probabilities=genes,
        size_factors=np.zeros(0),
        gene_mask=np.ones(len(genes), dtype=bool),
        topics=topics,
        origin="given",
    )
