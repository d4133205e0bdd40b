"""Differential expression between topics."""

from typing import Any, Literal

import numpy as np
from anndata import AnnData
from numpy.typing import ArrayLike

from .._arguments import check_choice, check_integer, check_number, check_shrink, warn_user
from .._core.expression.analysis import analyze_genes
from .._core.expression.gene_estimates import DEOptions
from .._core.simd.threads import use_threads
from .._core.types import Seed
from .._docstrings import fill_docstring
from .._store import Fit, read_fit, store_result, validate_result_key
from ._batch_confounding import describe_confounded_topics
from ._de_design import read_de_input
from ._de_table import build_tables
from ._fitting import serialize_seed

_MAX_DRAWS = 2**18


@fill_docstring
def differential_expression(
    adata: AnnData,
    *,
    key: str = "topics",
    layer: str | None = None,
    use_raw: bool = False,
    contrast: Literal["least_extreme", "null", "topic"] = "least_extreme",
    reference: str | None = None,
    shrink: bool | Literal["ash", "none"] | None = True,
    inference: Literal["calibrated", "conditional"] = "calibrated",
    size_factors: str | ArrayLike | None = None,
    pseudocount: float = 0.01,
    level: float = 0.68,
    n_draws: int = 512,
    rng: Seed = 0,
    n_jobs: int | None = None,
    key_added: str | None = None,
    copy: bool = False,
) -> AnnData | None:
    """Estimate how much each topic raises or lowers each gene.

    Each gene's counts are regressed on the topic proportions, which gives it one rate per topic.
    A log-fold change compares two rates, in log2. All genes are tested, including those that
    were masked out of the fit. :doc:`/differential_expression` has the method and its limits.

    Parameters
    ----------
    adata
        The annotated data matrix, with counts and a fit of any kind.
    $key
    layer
        The counts to test. By default, those that the fit read.
    use_raw
        Test all genes of ``adata.raw`` instead.
    contrast
        What a topic's rate is compared with when the result is read without a ``contrast``.
        ``"least_extreme"``: the other topic whose rate is closest, which finds the genes that are
        specific to a topic. ``"null"``: the gene's rate over all cells, which also finds genes that
        several topics share. Both of these are always stored. ``"topic"``: `reference`.
    reference
        The id or label of a topic, for ``contrast="topic"``.
    shrink
        Use adaptive shrinkage, which adds ``lfsr`` and ``svalue``. As in fastTopics, ``"ash"``
        stands for True, and ``"none"`` or None for False.
    inference
        ``"calibrated"`` allows for overdispersion, and tests each gene with proportions estimated
        without it. Groups and plain proportions are taken as given. It needs more cells or samples
        than topics. ``"conditional"`` is fastTopics' method: it takes the proportions as known and
        the noise as Poisson, and so has many false positives on pure noise.
    size_factors
        A column of ``obs``, or one positive number per cell. By default, the cells' total counts.
    pseudocount
        The count given to each gene in one extra cell per topic, which keeps rates above zero.
    level
        The coverage of the interval from ``lower`` to ``upper``.
    n_draws
        Posterior draws per gene in conditional inference, rounded up to a power of two.
    $rng, $n_jobs
        It does not change the result.
    key_added
        Where to store the result, by default ``f"{key}_de"``. Readers take it as ``de_key``.
    $copy

    $returns.copy
        Read the result with
        :func:`sctopics.get.differential_expression`. Sets:

        ``uns[key_added]["table"]``
            One row per topic and gene: ``gene``, ``topic``, and ``versus`` (the topic whose
            ``rate`` it is compared with, or ``"null"``); ``lfc`` and ``z``, shrunk if asked;
            ``lfsr`` and ``svalue``, only with shrinkage; and, never shrunk, ``lfc_mle``,
            ``lfc_unshrunk`` (the posterior mean), ``lower``, ``upper``, ``neg_log10_pvalue``,
            ``rate`` and ``null_rate``; and ``note``, which says why a row was not tested.
        ``uns[key_added]["contrasts"]``
            For each other contrast, the ``"prior"`` and the columns of the ``"table"`` that differ.
        ``uns[key_added]["notes"]``
            For each ``topic``, a ``note`` if it could not be tested at all.
        ``uns[key_added]["params"]``
            The arguments, and ``proportions``: ``"held_out"`` or ``"given"``. ``warnings`` is
            present if the fit's ``batch_key`` determines a topic.
        ``uns[key_added]["prior"]``
            With shrinkage, the normal mixture: ``topic``, ``sd`` and ``weight``; and ``raised``,
            which marks a topic's second mixture, for its significantly upregulated genes.
        ``uns[key_added]["diagnostics"]``
            For each gene, the ``dispersion`` and its ``degrees_of_freedom`` in calibrated
            inference, or the sampler's ``effective_draws`` and ``moves`` in conditional inference.
            What does not apply is 0.
        ``uns[key_added]["held_out"]``
            With held-out proportions, each topic's lowest ``agreement`` (correlation) with the
            stored ones, and the ``shift`` that was added to its errors.
        ``var[f"{key_added}_row"]``
            Each gene's row, so that the table follows subsetting. Not set with `use_raw`.

    $examples.counts
    >>> st.tl.fit_topics(adata, 6)
    >>> st.tl.differential_expression(adata)
    >>> calls = st.get.differential_expression(adata, max_lfsr=0.01, min_lfc=1)
    >>> "MS4A1" in set(calls["gene"])
    True
    """
    result_key = validate_result_key(adata, "tl.differential_expression", key, key_added, copy=copy)
    check_choice("inference", inference, ("calibrated", "conditional"))
    if check_integer("n_draws", n_draws, minimum=64) > _MAX_DRAWS:
        raise ValueError(f"n_draws must be at most {_MAX_DRAWS:,}, got n_draws={n_draws:,}.")
    fit = read_fit(adata, key)
    topic_index = _resolve_reference(fit, contrast, reference)
    options = DEOptions(
        reference=None,
        calibrated=inference == "calibrated",
        shrink=check_shrink(shrink),
        pseudocount=check_number("pseudocount", pseudocount, low=1e-6, high=1e3, closed=True),
        level=check_number("level", level, low=0.01, high=0.999, closed=True),
        n_draws=int(n_draws),
    )
    generator = np.random.default_rng(rng)

    with use_threads(n_jobs):
        de_input, source, genes, is_tested = read_de_input(
            adata, fit, layer, bool(use_raw), size_factors, calibrated=options.calibrated,
            reference=topic_index,
        )  # fmt: skip
        if topic_index is not None:
            options = options._replace(reference=de_input.topics.tolist().index(topic_index))
        result = analyze_genes(de_input, options, generator)
    tables = build_tables(result, de_input, genes, fit.ids, contrast)

    params: dict[str, Any] = {
        "key": key,
        "layer": source.layer,
        "use_raw": bool(use_raw),
        "contrast": contrast,
        "reference": None if topic_index is None else fit.ids[topic_index],
        "shrink": "ash" if options.shrink else "none",
        "inference": inference,
        "proportions": "given" if de_input.fitted is None else "held_out",
        "size_factors": size_factors if isinstance(size_factors, str | None) else "given",
        "pseudocount": options.pseudocount,
        "level": options.level,
        "n_draws": options.n_draws,
        "rng": serialize_seed(rng),
    }
    if warning := describe_confounded_topics(fit):
        warn_user(warning)
        params["warnings"] = [warning]
    adata = adata.copy() if copy else adata
    rows = np.where(is_tested, is_tested.cumsum() - 1, -1).astype(np.int32)
    store_result(
        adata, "tl.differential_expression", {"params": params, **tables}, key=key, name=result_key,
        gene_fields={} if use_raw else {"row": rows},
    )  # fmt: skip
    return adata if copy else None


def _resolve_reference(fit: Fit, contrast: str, reference: str | None) -> int | None:
    check_choice("contrast", contrast, ("least_extreme", "null", "topic"))
    if (contrast == "topic") != (reference is not None):
        raise ValueError(
            f"contrast={contrast!r} does not go with reference={reference!r}. To compare with one "
            f"topic, pass both contrast='topic' and a reference such as {fit.ids[0]!r}."
        )
    return None if reference is None else fit.get_topic_index(reference)
