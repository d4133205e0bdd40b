"""Plots of stored results. Each is imported on first use, because pyplot is slow to import."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ._annotate_topics import annotate_topics
    from ._check_model import check_model
    from ._differential_abundance import differential_abundance
    from ._embedding import embedding
    from ._hexbin import hexbin
    from ._loglik_vs_n_topics import loglik_vs_n_topics
    from ._match_topics import match_topics
    from ._progress import progress
    from ._proportions import proportions
    from ._report import report
    from ._select_n_topics import select_n_topics
    from ._spatial import spatial
    from ._structure import structure
    from ._top_genes import top_genes
    from ._trend import trend
    from ._volcano import volcano
    from ._volcano_interactive import volcano_interactive

__all__ = [
    "annotate_topics",
    "check_model",
    "differential_abundance",
    "embedding",
    "hexbin",
    "loglik_vs_n_topics",
    "match_topics",
    "progress",
    "proportions",
    "report",
    "select_n_topics",
    "spatial",
    "structure",
    "top_genes",
    "trend",
    "volcano",
    "volcano_interactive",
]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"._{name}", __name__), name)


def __dir__() -> list[str]:
    return __all__
