"""Summarise a fit."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from anndata import AnnData

from .._arguments import format_names
from .._docstrings import fill_docstring
from .._store import read_fit, read_result_warnings
from ._fit_statistics import compute_fit_statistics
from ._topic_quality import topic_quality

_BIN_LABELS = ("<0.1", "0.1-0.5", "0.5-0.9", ">0.9")
_BIN_EDGES = (0.1, 0.5, 0.9)


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Summary:
    """The return value of :func:`summary`."""

    model: str
    n_cells: int
    n_genes: int
    n_topics: int
    n_iterations: int
    converged: bool
    loglik_multinomial: float
    loglik_poisson: float
    deviance: float
    kkt_residual: float
    size_factors: pd.Series
    topics: pd.DataFrame
    unsupported_sets: list[str]
    warnings: list[str]
    proportion_bins: pd.DataFrame
    representatives: pd.DataFrame

    def __repr__(self) -> str:
        size = f"{self.n_topics} topics, {self.n_cells:,} cells, {self.n_genes:,} genes"
        lines = [f"{self.model} model: {size}"]
        if self.n_iterations:
            status = "converged" if self.converged else "did not converge"
            lines.append(f"{status} in {self.n_iterations:,} iterations")
        for name, value in (
            ("multinomial log-likelihood", self.loglik_multinomial),
            ("Poisson log-likelihood", self.loglik_poisson),
            ("deviance", self.deviance),
        ):
            if not np.isnan(value):
                lines.append(f"{name}: {value:,.2f}")
        table = pd.concat([self.topics, self.proportion_bins.add_prefix("cells ")], axis=1)
        flags = table.pop("flags")
        table = table.dropna(axis=1, how="all").rename_axis(None)
        if (table["id"] == table.index).all():
            table = table.drop(columns="id")
        lines += ["", table.to_string(float_format="{:.3f}".format)]
        if flag_lines := [f"{topic}: {text}" for topic, text in flags.items() if text]:
            lines += ["", "Flagged topics (see get.topic_quality):", *flag_lines]
        if self.unsupported_sets:
            names = format_names(self.unsupported_sets, 30)
            lines += ["", f"The data do not support these gene sets, which have no topic: {names}"]
        if self.warnings:
            lines += ["", "Warnings:", *self.warnings]
        return "\n".join(lines)


@fill_docstring
def summary(adata: AnnData, *, key: str = "topics") -> Summary:
    """Summarise a fit, for the cells and genes that `adata` holds now.

    Parameters
    ----------
    $adata, $key

    Returns
    -------
    Summary
        Prints as a short report. Its tables have a row per topic, by label. Its attributes:

        ``model``, ``n_cells``, ``n_genes``, ``n_topics``
            The kind of model, and its size. ``n_genes`` counts the genes that it covers.
        ``n_iterations``, ``converged``
            The optimiser's iteration count, and whether it converged.
        ``loglik_multinomial``, ``loglik_poisson``, ``deviance``
            Sums over the cells. NaN for a fit that holds proportions only.
        ``kkt_residual``
            The largest violation of the Karush-Kuhn-Tucker conditions at the last iteration. NaN
            for other fits, and after subsetting or a merge.
        ``size_factors``
            One per cell.
        ``topics``
            Each topic's ``id``, ``mean_proportion``, ``stability`` and ``flags``, as
            :func:`topic_quality` gives them.
        ``unsupported_sets``
            The `gene_sets` that got no topic, because the data do not support them.
        ``warnings``
            The warnings stored with the fit, then those of its current results, after their names.
        ``proportion_bins``
            The number of cells with a proportion under 0.1, up to 0.5, up to 0.9 and over 0.9.
        ``representatives``
            The proportions of the cell with the maximum for each topic, indexed by topic and cell.

    $examples.import
    >>> adata = st.datasets.simulate_toy(50, 20, 3)
    >>> st.get.summary(adata, key="truth").proportion_bins.sum(axis=1).tolist()
    [50, 50, 50]
    """
    quality, fit = topic_quality(adata, key=key), read_fit(adata, key)
    is_nonempty = ~np.isnan(fit.proportions[:, 0])
    proportions, labels = fit.proportions[is_nonempty], pd.Index(fit.labels, name="topic")
    n_above = [(proportions > edge).sum(axis=0) for edge in (-np.inf, *_BIN_EDGES)]
    top_cells = np.flatnonzero(is_nonempty)[proportions.argmax(axis=0)]
    top_index = pd.MultiIndex.from_arrays([labels, adata.obs_names[top_cells].rename("cell")])
    statistics = compute_fit_statistics(adata, fit)._asdict()
    del statistics["seconds"]
    return Summary(
        model=fit.model,
        n_cells=adata.n_obs,
        n_genes=int(fit.gene_mask.sum()),
        n_topics=len(labels),
        converged=fit.converged,
        size_factors=pd.Series(fit.size_factors, adata.obs_names, name="size_factor", copy=True),
        topics=quality[["id", "mean_proportion", "stability", "flags"]],
        unsupported_sets=list(fit.params.get("unsupported_sets", ())),
        warnings=[*fit.params.get("warnings", ()), *read_result_warnings(adata, key)],
        proportion_bins=pd.DataFrame(-np.diff(n_above, axis=0, append=0).T, labels, _BIN_LABELS),
        representatives=pd.DataFrame(fit.proportions[top_cells], top_index, fit.labels),
        **statistics,
    )
