"""Write a `Fit` to the fields of an AnnData, and read it back."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from .._arguments import format_names
from .._core.types import Integers
from ._columns import load_into_memory, read_obs_column
from ._fit import Batches, CountsSource, Fit, Posterior, UnmergedTopics
from ._hashes import CountsDigest
from ._kinds import (
    EMBEDDINGS,
    find_changed_axes,
    get_embedding_key,
    list_fit_keys,
    list_parts,
    read_entry,
)
from ._parts import DIGEST_SUFFIX, Parts, fields_to_parts, parts_to_fields, read_parts, write_parts
from ._writing import Fields, to_builtin, to_serializable, write_fields

_REMEDY = "Run tl.fit_topics again, or tl.project onto the original fit."


def write_fit(adata: AnnData, key: str, fit: Fit, *, source_key: str | None = None) -> None:
    """Replace the fit `key`. If `fit` is another form of the fit `source_key`, it keeps that id."""
    new_id = fit.compute_id() if source_key is None else read_fit_id(adata, source_key)
    entry: dict[str, Any] = {
        "model": fit.model,
        "origin": fit.origin,
        "id": new_id,
        **fit.hash_rows(),
        "n_genes": int(fit.gene_mask.sum()),
        "params": fit.params | fit.source._asdict(),
        "ids": fit.ids,
        "topics": fit.topics.reset_index(drop=True),
        "loglik": float(fit.loglik),
        "converged": bool(fit.converged),
        "progress": fit.progress,
        "cell_fields": list(fit.cell_fields),
        "gene_fields": list(fit.gene_fields),
    }
    cell_table, gene_table = fit.proportions, fit.gene_probabilities
    if fit.topic_scales is not None:
        entry["topic_scales"] = fit.topic_scales
        cell_table = cell_table * fit.size_factors[:, None] / fit.topic_scales
        gene_table = fit.require_gene_probabilities() * fit.topic_scales
    parts: Parts = {
        ("obsm", ""): pd.DataFrame(cell_table, columns=fit.ids),
        ("obs", "_size_factor"): fit.size_factors.astype(np.float64),
        ("obs", "_fit"): pd.Categorical.from_codes(np.zeros(adata.n_obs, np.int8), [new_id]),
        ("var", "_genes"): fit.gene_mask.copy(),
        ("var", "_fit"): pd.Categorical.from_codes(np.zeros(adata.n_vars, np.int8), [new_id]),
        **fields_to_parts("obs", fit.cell_fields),
        **fields_to_parts("var", fit.gene_fields),
    }
    if gene_table is not None:
        parts["varm", ""] = pd.DataFrame(gene_table, columns=fit.ids)
    if (digest := fit.counts_digest) is not None:
        parts["obsm", DIGEST_SUFFIX], parts["varm", DIGEST_SUFFIX], *entry["counts"] = digest
    if fit.batches is not None:
        codes, entry["batches"], parts["varm", "_batch_factors"] = fit.batches
        parts["obs", "_batch"] = pd.Categorical.from_codes(codes, fit.batches.names)
        parts["obsm", "_batch_index"] = codes[:, None].astype(np.int32)
    if fit.selection is not None:
        entry["selection"] = fit.selection
    if fit.posterior is not None:
        entry |= {"alpha": fit.posterior.alpha, "bound": float(fit.posterior.bound)}
        parts["obsm", "_posterior"] = fit.posterior.cell_concentrations
        parts["varm", "_posterior"] = fit.posterior.gene_concentrations
        parts["var", "_eta"] = fit.posterior.eta
    if fit.unmerged is not None:
        entry["unmerged"], parts["obsm", "_unmerged"], parts["varm", "_unmerged"] = fit.unmerged

    embeddings: dict[Any, Any] = {("obsm", get_embedding_key(key)): fit.proportions.copy()}
    if f"{key}_fit" in adata.obs.columns:
        replaces_other_fit = (read_obs_column(adata, f"{key}_fit") != new_id).any()
    else:
        replaces_other_fit = key in list_fit_keys(adata) and adata.uns[key]["id"] != new_id
    if replaces_other_fit:
        embeddings |= {("obsm", get_embedding_key(key, method)): None for method in EMBEDDINGS}
    write_parts(adata, key, "fit", entry, parts, embeddings)


def write_topics(adata: AnnData, key: str, topics: pd.DataFrame) -> None:
    """Replace the fit's table of topics (labels, colours and so on), which invalidates nothing."""
    write_fields(adata, build_topics_field(adata, key, topics))


def build_topics_field(adata: AnnData, key: str, topics: pd.DataFrame) -> Fields:
    """Return the fit's uns entry with `topics` as its table of topics."""
    table = to_serializable(topics.reset_index(drop=True))
    return {("uns", key): {**load_into_memory(adata.uns[key]), "topics": table}}


def read_fit_id(adata: AnnData, key: str) -> str:
    """Return the id under which the fit was stored, which subsetting does not change."""
    return str(_read_fit_entry(adata, key)["id"])


def read_fit(adata: AnnData, key: str) -> Fit:
    """Return the fit `key` for the current cells and genes, or raise if it is inconsistent."""
    entry = _read_fit_entry(adata, key)
    topics = _read_topics(adata, key, entry)
    parts, _ = read_parts(adata, key, entry, "obs", _REMEDY)
    parts |= _read_gene_parts(adata, key, entry)
    cell_table, gene_table = np.array(parts["obsm", ""][topics["id"]], np.float64, order="C"), None
    if ("varm", "") in parts:
        gene_table = np.array(parts["varm", ""][topics["id"]], np.float64, order="C")
    if (topic_scales := entry.get("topic_scales")) is not None:
        cell_table, gene_table = cell_table * topic_scales, gene_table / topic_scales
        with np.errstate(invalid="ignore"):
            cell_table /= cell_table.sum(axis=1, keepdims=True)
    cells, genes = parts_to_fields("obs", parts), parts_to_fields("var", parts)
    posterior = unmerged = digest = None
    if "alpha" in entry:
        concentrations = cells["posterior"], genes["posterior"]
        posterior = Posterior(entry["alpha"], genes["eta"], *concentrations, float(entry["bound"]))
    if "unmerged" in entry:
        unmerged = UnmergedTopics(list(entry["unmerged"]), cells["unmerged"], genes["unmerged"])
    if "counts" in entry:
        gene_totals = parts["varm", DIGEST_SUFFIX][:, 0]
        digest = CountsDigest(parts["obsm", DIGEST_SUFFIX], gene_totals, *entry["counts"])
    params = to_builtin(entry["params"])
    fit = Fit(
        proportions=cell_table,
        gene_probabilities=gene_table,
        size_factors=cells["size_factor"].astype(np.float64),
        gene_mask=genes["genes"].astype(bool),
        topics=topics,
        origin=entry["origin"],
        source=CountsSource(*(params.pop(name, None) for name in CountsSource._fields)),
        params=params,
        loglik=float(entry["loglik"]),
        converged=bool(entry["converged"]),
        progress=entry["progress"],
        topic_scales=topic_scales,
        posterior=posterior,
        unmerged=unmerged,
        counts_digest=digest,
        selection=entry.get("selection"),
        cell_fields={name: np.asarray(cells[name]) for name in entry.get("cell_fields", ())},
        gene_fields={name: np.asarray(genes[name]) for name in entry.get("gene_fields", ())},
    )
    changed_axes = find_changed_axes(entry, fit)
    if batch_names := list(entry.get("batches", ())):
        codes = _read_batch_codes(key, batch_names, cells, is_subset="cells" in changed_axes)
        fit = replace(fit, batches=Batches(codes, batch_names, genes["batch_factors"]))
    if changed_axes:
        # The log-likelihood and the bound are sums over the original cells and genes.
        fit = replace(fit, loglik=np.nan, posterior=posterior and posterior._replace(bound=np.nan))
    return fit


def _read_fit_entry(adata: AnnData, key: str) -> Mapping[str, Any]:
    entry = read_entry(adata, key, "fit")
    if f"{key}_fit" in adata.obs.columns:
        _check_fit_ids(read_obs_column(adata, f"{key}_fit"), key, entry, "obs")
        if entry is None:
            raise ValueError(
                f"adata.uns[{key!r}] is missing, as after concat. Concatenate with merge='same' "
                f"and uns_merge='first' to keep a fit. {_REMEDY}"
            )
    if entry is None:
        raise ValueError(
            f"There is no fit under key={key!r}. Stored fits: "
            f"{format_names(list_fit_keys(adata))}. Run tl.fit_topics first, or pass one of those "
            "as key."
        )
    return entry


def _check_fit_ids(column: Any, key: str, entry: Mapping[str, Any] | None, axis: str) -> None:
    ids = pd.unique(column)
    if len(ids) > 1 or (entry is not None and len(ids) == 1 and str(ids[0]) != entry["id"]):
        raise ValueError(
            f"The {'cells' if axis == 'obs' else 'genes'} do not all come from the one fit "
            f"{key!r}, as after concat (adata.{axis}['{key}_fit'] holds {format_names(ids)}), so "
            f"their topics do not correspond. {_REMEDY}"
        )


def _read_topics(adata: AnnData, key: str, entry: Mapping[str, Any]) -> pd.DataFrame:
    """Return the table of topics in the stored order, which arrays such as the posterior have."""
    topics: pd.DataFrame = entry["topics"]
    ids, ids_by_attribute = list(entry.get("ids", topics["id"])), {"uns": topics["id"]}
    for attribute, suffix in list_parts(entry):
        if not suffix and key in (tables := getattr(adata, attribute)):
            ids_by_attribute[attribute] = getattr(tables[key], "columns", ())
    for attribute, current_ids in ids_by_attribute.items():
        if sorted(map(str, current_ids)) != sorted(ids):
            raise ValueError(
                f"adata.{attribute}[{key!r}] must have the topic ids {format_names(ids)}, but has "
                f"{format_names(current_ids)}. Run tl.fit_topics again, label topics with "
                "tl.rename_topics, or store your own values with tl.add_fit."
            )
    return topics.iloc[pd.Index(topics["id"]).get_indexer(ids)].reset_index(drop=True)


def _read_gene_parts(adata: AnnData, key: str, entry: Mapping[str, Any]) -> Parts:
    """Read the per-gene parts. Genes added by an outer join get the values of masked genes."""
    parts, has_values = read_parts(adata, key, entry, "var", _REMEDY)
    if ("var", "_fit") in parts:
        _check_fit_ids(parts.pop(("var", "_fit"))[has_values], key, entry, "var")
    if not has_values.all():
        parts = {part_key: part.copy() for part_key, part in parts.items()}
        for (_, suffix), part in parts.items():
            part[~has_values] = float(suffix == "_batch_factors")
    return parts


def _read_batch_codes(
    key: str, names: list[str], cell_fields: Mapping[str, Any], *, is_subset: bool
) -> Integers:
    """Return each cell's index into `names`, the batches at the time of the fit."""
    if "batch_index" in cell_fields:
        return np.asarray(cell_fields["batch_index"][:, 0], np.intp)
    # Up to 0.3 only the labels were stored. Exchanged labels look like reordered categories.
    labels = pd.Categorical(cell_fields["batch"]).remove_unused_categories()
    indices = pd.Index(names).get_indexer(labels.categories)
    is_merged = len(indices) < len(names) and not is_subset
    if is_merged or labels.isna().any() or (np.diff(indices, prepend=-1) <= 0).any():
        raise ValueError(
            f"adata.obs['{key}_batch'] has the categories {format_names(labels.categories)}, but "
            f"the batch factors are for {format_names(names)}. Restore each cell's batch and the "
            "order of the categories, or run tl.fit_topics again."
        )
    return indices[labels.codes]
