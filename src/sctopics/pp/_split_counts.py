"""Binomial thinning."""

import numpy as np
from anndata import AnnData
from scipy import sparse

from .._arguments import check_number
from .._core.types import Seed
from .._docstrings import fill_docstring
from .._input import read_counts
from .._store import CountsSource, check_writable, write_fields

#: float32 represents every integer below this.
_MAX_EXACT_COUNT = 2**24


@fill_docstring
def split_counts(
    adata: AnnData,
    *,
    fraction: float = 0.8,
    layer: str | None = None,
    use_raw: bool = False,
    rng: Seed = 0,
    key_added: tuple[str, str] = ("train", "test"),
    copy: bool = False,
) -> AnnData | None:
    """Assign each molecule at random to one of two layers.

    If the counts are Poisson, the layers are independent given the rates, so a model fitted to
    one can be scored on the other. Overdispersion is shared by both layers, and biases such a
    score towards larger models; :func:`~sctopics.tl.select_n_topics` avoids that.

    Parameters
    ----------
    adata
        Raw counts.
    fraction
        The probability that a molecule is assigned to the first layer.
    $layer, $use_raw, $rng
    key_added
        The names of the two layers.
    $copy

    $returns.copy
        Sets ``layers["train"]`` and ``layers["test"]``: sparse
        matrices in memory, which sum to the counts.

    $examples.counts
    >>> st.pp.split_counts(adata)
    >>> st.tl.fit_topics(adata, 4, layer="train")
    >>> held_out = st.get.loglik(adata, layer="test").sum()
    """
    if isinstance(key_added, str) or len(key_added) != 2 or len({layer, *key_added}) != 3:
        raise ValueError(
            f"key_added={key_added!r} must name two layers, other than the one that is read."
        )
    for name in key_added:
        check_writable(adata, name, copy=copy)
    fraction = check_number("fraction", fraction, high=1)
    generator = np.random.default_rng(rng)
    source = CountsSource(layer, bool(use_raw))
    blocks = read_counts(adata, source, options=("layer", "use_raw")).iterate_blocks()
    # `test` starts with all counts, and keeps those that `train` does not draw.
    test = sparse.csr_matrix(sparse.vstack([x.by_cell.to_scipy(adata.n_vars) for x in blocks]))
    if test.data.max(initial=0) >= _MAX_EXACT_COUNT:
        raise ValueError(
            f"A count of {test.data.max():,.0f} is too large to split exactly; the limit is "
            f"{_MAX_EXACT_COUNT - 1:,}. Drop the genes that have such counts."
        )
    train = test.copy()
    # Most counts are 1, for which a uniform draw is several times as fast.
    train.data[:] = generator.random(test.nnz) < fraction
    above_one = np.flatnonzero(test.data > 1)
    train.data[above_one] = generator.binomial(test.data[above_one].astype(np.int32), fraction)
    test.data -= train.data
    for part in (train, test):
        part.eliminate_zeros()
    adata = adata.copy() if copy else adata
    write_fields(adata, {("layers", key_added[0]): train, ("layers", key_added[1]): test})
    return adata if copy else None
