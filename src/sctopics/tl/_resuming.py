"""Resuming a stored fit, whose settings become the defaults of the call."""

from collections.abc import Callable
from functools import wraps
from inspect import signature
from typing import Any, cast

from anndata import AnnData

from .._core.fit.initialization import METHODS
from .._store import Fit, list_fit_keys, read_fit

_SETTINGS = ("estimator", "batch_key", "method", "extrapolate", "n_inner", "beta", "beta_max")
#: A setting is not inherited if the call passes the one that it depends on.
_DEPENDENCIES = {
    "layer": "use_raw",
    "use_raw": "layer",
    "extrapolate": "method",
    "beta": "beta_max",
    "tol": "estimator",
}


def inherit_settings[Function: Callable[..., Any]](model: str) -> Callable[[Function], Function]:
    """Decorate the function that fits `model`, to take defaults from the fit that `init` names."""

    def decorate(function: Function) -> Function:
        parameters = signature(function).parameters

        @wraps(function)
        def call_with_defaults(adata: AnnData, *args: Any, **kwargs: Any) -> Any:
            init, settings = kwargs.get("init"), {}
            if isinstance(init, str) and init not in METHODS and init in list_fit_keys(adata):
                settings = _get_settings(read_fit(adata, init), model)
            defaults = {
                name: value
                for name, value in settings.items()
                if name in parameters and _DEPENDENCIES.get(name) not in kwargs
            }
            return function(adata, *args, **(defaults | kwargs))

        return cast(Function, call_with_defaults)

    return decorate


def _get_settings(fit: Fit, model: str) -> dict[str, Any]:
    """Return the settings of `fit` that apply to a new fit of `model`, a value of `Fit.model`."""
    settings = fit.source._asdict() | {"mask_var": fit.gene_mask}
    if fit.origin != "fitted" or "lda" in (fit.model, model):
        return settings
    params = {"estimator": "mle"} | fit.params
    settings |= {name: params[name] for name in _SETTINGS if params.get(name) is not None}
    # Poisson NMF has no robust estimator. A tolerance of 0 belongs to one call's `max_iter`.
    if model == "multinomial" or params["estimator"] == "mle":
        settings |= {name: params[name] for name in ("tol", "kkt_tol") if params.get(name)}
    for name, fields in (("update_obs", fit.cell_fields), ("update_var", fit.gene_fields)):
        settings[name] = fields["free"].astype(bool) if "free" in fields else params.get(name, True)
    return settings
