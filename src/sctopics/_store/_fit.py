"""A fit in memory, always in its multinomial form."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd

from .._arguments import format_names
from .._core.types import Floats, Integers, Mask
from ._hashes import CountsDigest, hash_ordered, hash_row_set
from ._palette import get_default_colors


class CountsSource(NamedTuple):
    """Which matrix of the AnnData holds the counts, and whether they may be fractional."""

    layer: str | None = None
    use_raw: bool = False
    allow_fractional: bool = False


class Batches(NamedTuple):
    """Each cell's batch (an index into `names`) and the genes x batches factors."""

    codes: Integers
    names: list[str]
    factors: Floats


class Posterior(NamedTuple):
    """LDA's priors, the Dirichlet parameters of its posterior, and its evidence lower bound."""

    alpha: Floats
    eta: Floats
    cell_concentrations: Floats
    gene_concentrations: Floats
    bound: float


class UnmergedTopics(NamedTuple):
    """The topics as they were fitted, before any merge. A `Posterior` refers to these."""

    ids: list[str]
    proportions: Floats
    gene_probabilities: Floats


@dataclass(frozen=True, kw_only=True, eq=False)
class Fit:
    """A fit, with one row for each cell and gene of its AnnData.

    The rate of cell c and gene g is
    ``size_factors[c] * proportions[c] @ gene_probabilities[g]``, times its batch's factor.
    """

    #: Cells x topics. Rows sum to 1, or are NaN for a cell with no counts.
    proportions: Floats
    #: Genes x topics, or None for plain proportions. Columns sum to at most 1.
    gene_probabilities: Floats | None
    size_factors: Floats
    #: The genes that the model covers. Counts in the others are ignored.
    gene_mask: Mask
    #: One row per topic: id, label, colour, stability, and any further columns.
    topics: pd.DataFrame
    #: How the proportions were obtained.
    origin: Literal["fitted", "projected", "groups", "given"]
    source: CountsSource = field(default_factory=CountsSource)
    params: dict[str, Any] = field(default_factory=dict)
    #: Multinomial. NaN when unknown, as after subsetting.
    loglik: float = np.nan
    converged: bool = True
    progress: pd.DataFrame = field(default_factory=pd.DataFrame)
    #: The factors' column sums, if the fit is stored in its Poisson form.
    topic_scales: Floats | None = None
    batches: Batches | None = None
    posterior: Posterior | None = None
    unmerged: UnmergedTopics | None = None
    #: Detects changes to the counts after the fit.
    counts_digest: CountsDigest | None = None
    #: The result of tl.select_n_topics that set the number of topics.
    selection: Mapping[str, Any] | None = None
    #: Further vectors or tables with a row for each cell or gene, stored as ``f"{key}_{name}"``.
    cell_fields: dict[str, np.ndarray] = field(default_factory=dict)
    gene_fields: dict[str, np.ndarray] = field(default_factory=dict)

    @property
    def model(self) -> str:
        """The name of the model, as stored."""
        if self.topic_scales is not None:
            return "poisson_nmf"
        return "multinomial" if self.posterior is None else "lda"

    @property
    def ids(self) -> list[str]:
        """The topics' ids."""
        return self.topics["id"].tolist()

    @property
    def labels(self) -> list[str]:
        """The topics' names in plots and tables."""
        return self.topics["label"].tolist()

    @property
    def loadings(self) -> Floats:
        """The Poisson loadings for `gene_probabilities`; 0 for a cell with no counts."""
        return np.nan_to_num(self.proportions * self.size_factors[:, None])

    def require_gene_probabilities(self) -> Floats:
        """Return the gene probabilities, or raise if the fit has none."""
        if self.gene_probabilities is None:
            raise ValueError(
                "This fit holds proportions only. Pass gene_probabilities to tl.add_fit, "
                "or run tl.fit_topics."
            )
        return self.gene_probabilities

    def get_topic_index(self, topic: object) -> int:
        """Return the column index of the topic with this id or label."""
        for names in (self.ids, self.labels):
            if isinstance(topic, str) and topic in names:
                return names.index(topic)
        choices = format_names(dict.fromkeys(self.ids + self.labels), 60)
        raise ValueError(f"There is no topic {topic!r}. Valid ids and labels: {choices}.")

    def get_topic_indices(self, topics: str | Iterable[str] | None) -> list[int]:
        """Return the column indices of one topic, several, or (for None) all."""
        if topics is None:
            return list(range(len(self.topics)))
        if isinstance(topics, str) or not isinstance(topics, Iterable):
            return [self.get_topic_index(topics)]
        indices = [self.get_topic_index(topic) for topic in topics]
        if not indices or len(set(indices)) < len(indices):
            ids = format_names(self.ids[index] for index in indices)
            raise ValueError(f"Specify at least one topic, and each only once. Got {ids}.")
        return indices

    def hash_rows(self) -> dict[str, str]:
        """Hash the set of cells and the set of modelled genes, independently of order and names."""
        genes = self.gene_mask if self.gene_probabilities is None else self.gene_probabilities
        cell_hash = hash_row_set(self.size_factors, self.proportions)
        return {"cells": cell_hash, "genes": hash_row_set(genes[self.gene_mask])}

    def compute_id(self) -> str:
        """Derive the fit's id from its topic ids, proportions and gene probabilities."""
        tables = (self.proportions, self.gene_probabilities)
        return hash_ordered(" ".join(self.ids), *(table for table in tables if table is not None))


def create_topics_table(n_topics: int, labels: Sequence[str] | None = None) -> pd.DataFrame:
    """Create the table of topics k1, k2 and so on."""
    ids = [f"k{number}" for number in range(1, n_topics + 1)]
    table = pd.DataFrame({"id": ids, "label": ids if labels is None else list(labels)})
    return table.assign(colour=get_default_colors(n_topics), stability=np.nan)
