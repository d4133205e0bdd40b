"""Convert a Poisson NMF to a topic model."""

from dataclasses import replace

from anndata import AnnData

from .._arguments import format_names
from .._docstrings import fill_docstring
from .._store import DEFAULT_KEY, check_writable, list_fit_keys, read_fit, write_fit


@fill_docstring
def to_multinomial(
    adata: AnnData, *, key: str | None = None, key_added: str | None = None, copy: bool = False
) -> AnnData | None:
    """Store a Poisson NMF as the multinomial topic model that has the same rates.

    A fit that has this form already keeps its values.

    Parameters
    ----------
    $adata
    key
        The fit to convert. By default the one in Poisson form: of several, ``"topics"`` or else
        ``"nmf"``, the default key of :func:`~sctopics.tl.fit_poisson_nmf`.
    $key_added.replace, $copy

    $returns.copy
        Stores the complete fit under `key_added`, with:

        ``obsm[key_added]``
            Topic proportions: each row sums to 1.
        ``varm[key_added]``
            Gene probabilities: each column sums to 1.
        ``obs[f"{key_added}_size_factor"]``
            The factors that convert the proportions back to expected counts per topic.

    $examples.import
    >>> adata = st.datasets.simulate_counts(50, 20, 3)
    >>> st.tl.to_multinomial(adata, key="truth", key_added="topics")
    >>> adata.varm["topics"].sum().round(6).tolist()
    [1.0, 1.0, 1.0]
    """
    key = _find_poisson_key(adata) if key is None else key
    key_added = key if key_added is None else key_added
    check_writable(adata, key_added, "fit", copy=copy)
    fit = replace(read_fit(adata, key), topic_scales=None)
    adata = adata.copy() if copy else adata
    write_fit(adata, key_added, fit, source_key=key)
    return adata if copy else None


def _find_poisson_key(adata: AnnData) -> str:
    keys = list_fit_keys(adata, model="poisson_nmf")
    keys = [key for key in (DEFAULT_KEY, "nmf") if key in keys][:1] or keys
    if len(keys) > 1:
        raise ValueError(f"The fits {format_names(keys)} are all in Poisson form. Pass one as key.")
    return keys[0] if keys else DEFAULT_KEY
