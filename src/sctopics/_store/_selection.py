"""Store the result of tl.select_n_topics, and find the one that applies to a fit."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from anndata import AnnData

from ._fit import Fit
from ._kinds import FORMAT, Kind, get_kind, read_entry, require_entry
from ._layout import read_fit
from ._writing import to_builtin, to_serializable, write_fields

_DEFAULT_KEY = "select_n_topics"
_KIND: Kind = "tl.select_n_topics"


def write_selection(adata: AnnData, entry: Mapping[str, Any], key: str = _DEFAULT_KEY) -> None:
    """Store a selection. Its ``"inputs"`` are `CountsDigest.hash_inputs` of its counts."""
    header = {"format": FORMAT, "kind": _KIND, "shape": np.array(adata.shape)}
    write_fields(adata, {("uns", key): to_serializable(header | dict(entry))})


def read_selection(adata: AnnData, key: str = _DEFAULT_KEY) -> Mapping[str, Any]:
    """Return the selection stored as `key`, or the one that applies to the fit `key`."""
    if read_entry(adata, key, "fit") is not None:
        if (selection := find_selection(adata, read_fit(adata, key))) is None:
            raise ValueError(
                f"No stored selection has the counts, batches and estimator of the fit {key!r}. "
                f"Run {_KIND} with the fit's arguments."
            )
        return selection
    selection = require_entry(adata, key, _KIND)
    if tuple(selection["shape"]) != adata.shape:
        raise ValueError(
            f"adata.uns[{key!r}] was computed from other cells or genes than adata now "
            f"holds, as after subsetting. Run {_KIND} again."
        )
    return selection


def find_selection(adata: AnnData, fit: Fit) -> Mapping[str, Any] | None:
    """Return a selection with the fit's counts, batches and estimator, preferring the fit's own."""
    if fit.origin != "fitted" or fit.model == "lda":
        return None
    keys = [key for key, entry in adata.uns.items() if get_kind(entry) == _KIND]
    keys.sort(key=lambda key: key != _DEFAULT_KEY)
    candidates = [fit.selection, *(read_entry(adata, key, _KIND) for key in keys)]
    return next((entry for entry in candidates if entry and _applies_to(entry, fit)), None)


def _applies_to(selection: Mapping[str, Any], fit: Fit) -> bool:
    params, fit_params = to_builtin(selection["params"]), fit.params | fit.source._asdict()
    if params.get("estimator", "mle") != fit_params.get("estimator", "mle"):
        return False
    if "inputs" in selection:
        digest, batch_codes = fit.counts_digest, fit.batches and fit.batches.codes
        return digest is not None and selection["inputs"] == digest.hash_inputs(batch_codes)
    # Up to 0.3 a selection did not identify its cells or mask, so it must have set this n_topics.
    return (
        fit_params.get("n_topics_chosen", False)
        and fit_params["n_topics"] == selection["recommended"]
        and tuple(selection.get("shape", ())) == (len(fit.proportions), len(fit.gene_mask))
        and all(
            params.get(name) == fit_params.get(name) for name in ("layer", "use_raw", "batch_key")
        )
    )
