"""Corresponding topics of several fits."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
from anndata import AnnData

from .._arguments import check_number, format_names, warn_user
from .._core.evaluate.matching import TopicMatches, TopicProfiles, match_profiles
from .._core.matrix.counts import build_indicator_matrix
from .._core.types import Integers
from .._docstrings import fill_docstring
from .._input._gene_names import explain_name_mismatch, find_identifier_columns, match_gene_names
from .._store import Programs, read_programs

type Fits = Mapping[str, AnnData | pd.DataFrame]

#: Bounds the memory of the dense topics x topics similarity matrix.
_MAX_TOPICS = 4000
#: Each pair of fits must share more than this fraction of the smaller one's genes.
_MIN_SHARED_FRACTION = 0.05


@fill_docstring
def match_topics(
    fits: Fits, *, key: str | Mapping[str, str] = "topics", min_similarity: float = 0.4
) -> pd.DataFrame:
    """Match the topics of two or more fits by their genes.

    A topic's signature is its most upregulated genes against the other topics of the same fit.
    Two topics match if their signatures correlate, and each is the other's best match in its fit.
    So a topic with no counterpart has no row, nor has the less similar half of a split topic.

    Parameters
    ----------
    fits
        By name, each fitted AnnData, result of :func:`programs`, or genes x programs DataFrame.
        Genes are matched through `var_names` or the identifier columns of ``var``.
    key
        The fit in each AnnData, or a dict from the names in `fits` to their keys.
    $min_similarity

    $returns.table
        A row per matched pair: ``fit``, ``topic``, ``other_fit``, ``other_topic`` and their
        ``similarity``. Pairs are clustered into a ``program``, numbered from 1 by descending
        ``n_fits``, the number of fits that have it.

    $examples.import
    >>> adata = st.datasets.simulate_lda(400, 300, 3)
    >>> st.tl.fit_topics(adata, 3)
    >>> matches = st.get.match_topics({"ours": adata, "true": adata.varm["truth"]})
    >>> sorted(matches["other_topic"])
    ['k1', 'k2', 'k3']
    """
    topics, matches = find_matches(fits, key, min_similarity)
    first, second = matches.pairs.T
    programs = matches.program_indices[first]
    table = topics.iloc[first].reset_index(drop=True)
    table[["other_fit", "other_topic"]] = topics.iloc[second].reset_index(drop=True)
    table["similarity"] = matches.similarity[first, second]
    table["program"] = programs + 1
    table["n_fits"] = np.bincount(matches.program_indices + 1)[programs + 1]
    return table.sort_values("program", kind="stable", ignore_index=True)


def find_matches(
    fits: Fits, key: str | Mapping[str, str], min_similarity: float
) -> tuple[pd.DataFrame, TopicMatches]:
    """Return each topic's ``fit`` and ``topic`` (its label), and the matches."""
    min_similarity = check_number("min_similarity", min_similarity, high=1, closed=True)
    if not isinstance(fits, Mapping) or len(fits) < 2:
        raise ValueError("fits must be a dict of two or more, such as {'ours': a, 'theirs': b}.")
    keys = key if isinstance(key, Mapping) else dict.fromkeys(fits, key)
    if unknown := [name for name in keys if name not in fits]:
        raise ValueError(
            f"key names {format_names(unknown)}, but the fits are {format_names(fits)}."
        )
    references = {name: _read_programs(name, fits[name], keys.get(name, "topics")) for name in fits}
    rows = [(name, label) for name, programs in references.items() for label in programs.fit.labels]
    if len(rows) > _MAX_TOPICS:
        raise ValueError(
            f"The fits have {len(rows):,} topics in all, and at most {_MAX_TOPICS:,} can be "
            "matched at once. Match them in subsets, each with one common reference."
        )
    profiles = []
    for programs, gene_ids in zip(references.values(), _assign_gene_ids(references), strict=True):
        # The probabilities of genes with the same id are summed.
        unique_ids, inverse = np.unique(gene_ids, return_inverse=True)
        indicator = build_indicator_matrix(inverse, len(unique_ids))
        profiles.append(TopicProfiles(indicator @ programs.to_frame().to_numpy(), unique_ids))
    return pd.DataFrame(rows, columns=["fit", "topic"]), match_profiles(profiles, min_similarity)


def _read_programs(name: str, fit: object, key: str) -> Programs:
    try:
        programs = read_programs(fit, key, name=f"fits[{name!r}]")
    except ValueError as error:
        raise ValueError(f"The fit {name!r} cannot be matched. {error}") from error
    if len(programs.fit.labels) < 2:
        raise ValueError(
            f"The fit {name!r} has one topic, but a signature is relative to the other topics of "
            "the same fit. Pass the fit with all its topics."
        )
    return programs


def _assign_gene_ids(fits: Mapping[str, Programs]) -> list[Integers]:
    """Return an integer id for each fit's observed genes, equal for genes that match."""
    # The fit with most identifier columns comes first, because it links ids with symbols.
    id_columns = {name: [*find_identifier_columns(fits[name].var)] for name in fits}
    first, *others = sorted(fits, key=lambda name: -len(id_columns[name]))
    known_genes = fits[first].var[id_columns[first]]
    gene_ids = np.arange(len(known_genes))
    rows = {first: gene_ids}
    for name in others:
        matches = match_gene_names(fits[name].var, known_genes)
        if matches.is_ambiguous.any():
            warn_user(
                f"Genes of fits[{name!r}] with ambiguous names are not matched: "
                f"{format_names(matches.query_names[matches.is_ambiguous].unique())}."
            )
        is_new, is_matched = matches.query_codes < 0, matches.target_codes >= 0
        rows[name] = np.where(is_new, len(gene_ids) + is_new.cumsum() - 1, matches.query_codes)
        gene_ids = np.where(is_matched, gene_ids[matches.target_codes], gene_ids)
        gene_ids = np.append(gene_ids, rows[name][is_new])
        new_names = matches.query_names[is_new]
        columns = {} if matches.target_column is None else {matches.target_column: new_names}
        known_genes = pd.concat([known_genes, pd.DataFrame(columns, index=new_names)])
    ids_by_fit: list[Integers] = [gene_ids[rows[name]][fits[name].is_observed] for name in fits]
    _check_overlap(fits, ids_by_fit, len(gene_ids))
    return ids_by_fit


def _check_overlap(fits: Mapping[str, Programs], ids_by_fit: list[Integers], n_genes: int) -> None:
    has_gene = np.array([np.bincount(ids, minlength=n_genes) > 0 for ids in ids_by_fit], np.float32)
    n_shared = has_gene @ has_gene.T
    thresholds = _MIN_SHARED_FRACTION * np.minimum.outer(n_shared.diagonal(), n_shared.diagonal())
    if len(pairs := np.argwhere(n_shared <= thresholds)):
        first, second = (list(fits)[index] for index in pairs[0])
        raise ValueError(
            f"The fits {first!r} and {second!r} share only {n_shared[*pairs[0]]:,.0f} genes. "
            f"{explain_name_mismatch(fits[first].var, fits[second].var, repr(first), repr(second))}"
        )
