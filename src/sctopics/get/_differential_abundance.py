"""Reading the tests of differential abundance."""

import pandas as pd
from anndata import AnnData

from .._arguments import repeat_warnings
from .._docstrings import fill_docstring
from .._store import resolve_result


@fill_docstring
def differential_abundance(
    adata: AnnData, *, key: str = "topics", da_key: str | None = None
) -> pd.DataFrame:
    """Return the table of :func:`sctopics.tl.differential_abundance`, unless it is outdated.

    Warnings that were stored with the result are raised again.

    Parameters
    ----------
    $adata.result, $key, $da_key

    $returns.table
        A row per ``group``, ``condition`` and ``topic`` (its label), with these columns. Results
        that version 0.2 stored end at ``padj``.

        ``effect``, ``lower``, ``upper``
            The log2 ratio against the reference, and its confidence interval. For a trend, the
            change in the log2 share per unit of the condition.
        ``pvalue``, ``padj``
            Before and after Benjamini and Hochberg's adjustment over all tests in the table.
        ``tested``
            False if too few of the compared samples have more of the topic than noise explains. Its
            effect is then 0, and its p-value 1.
        ``share``, ``n_samples``, ``reference_share``, ``n_reference``
            The mean share in the condition's replicates (samples, or pooled donors) and their
            number, and the same for the reference. In a paired design, a donor without both is not
            counted. For a trend, the sides are the replicates above the mean value and the rest.

    $examples.abundance
    >>> st.get.differential_abundance(adata, key="truth").shape
    (3, 13)
    """
    entry, fit, *_ = resolve_result(adata, "tl.differential_abundance", key=key, name=da_key)
    repeat_warnings(entry["params"])
    labels = dict(zip(fit.ids, fit.labels, strict=True))
    table = entry["table"].reset_index(drop=True)
    return table.assign(topic=table["topic"].map(labels))
