"""Parameter descriptions and sections that several public docstrings share."""

import re
from collections.abc import Callable

_PARAMETERS = {
    "adata": "The annotated data matrix, with a fit.",
    "adata.any_form": "The annotated data matrix, with a fit in any form.",
    "adata.de": "Holds a fit and the result of :func:`sctopics.tl.differential_expression`.",
    "adata.fits": "The annotated data matrix, with the fits.",
    "adata.result": "The annotated data matrix, with the result.",
    "allow_fractional": "Accept counts that are not integers, as from alevin, kallisto or SoupX.",
    "annotation_key": "The result's ``key_added``, if it was given one.",
    "ax": "Where to draw.",
    "ax.panels": "Where to draw: one Axes per panel.",
    "check_key": "The result's ``key_added``, if it was given one.",
    "copy": "Return a modified copy instead of modifying `adata`.",
    "da_key": "The result's ``key_added``, if it was given one.",
    "de_key": "The ``key_added`` of :func:`sctopics.tl.differential_expression`, if it had one.",
    "dimensions": "The two columns of the embedding to show, counted from 0.",
    "gene_symbols": "A column of ``var`` by which to name the genes.",
    "key": "The key of the fit.",
    "key_added": "The key under which the fit is stored.",
    "key_added.replace": "Where to store the result. By default it replaces the fit under `key`.",
    "layer": "The layer with the counts. By default ``X``.",
    "mask_var": "The genes to use: a boolean column of ``var``, or a mask. By default all.",
    "min_similarity": "The minimum correlation of a match.",
    "n_jobs": "The number of threads. By default all cores.",
    "n_cells": "The number of cells.",
    "n_genes": "The number of genes.",
    "n_topics": "The number of topics.",
    "ncols": "Panels per row.",
    "palette": "A colour for each topic shown, or a dict from topics to colours.",
    "rng": "A seed or a random generator.",
    "show": "Whether to show the figure. By default ``scanpy.settings.autoshow`` decides.",
    "topics": "The topics to show. By default all.",
    "topics.table": "The id or label of one topic, or several. By default all.",
    "use_raw": "Whether to read the counts of `adata`'s genes from ``.raw``.",
}
_RETURNS = {
    "axes": "The Axes, unless the figure is shown.",
    "figure": "The Figure, unless it is shown.",
    "panels": "The Axes of one panel or the Figure of several, unless the figure is shown.",
    "adata": "anndata.AnnData",
    "table": "pandas.DataFrame",
    "copy": "anndata.AnnData or None\n    The copy if `copy`, else None.",
    "topic_model": """anndata.AnnData
    Sparse counts in ``X``, and the truth as a fit under the key ``"truth"``: topic
    proportions in ``obsm["truth"]`` and gene probabilities in ``varm["truth"]``.""",
    "poisson_nmf": """anndata.AnnData
    Sparse counts in ``X``, and the truth as a Poisson NMF under the key ``"truth"``:
    loadings in ``obsm["truth"]`` and factors in ``varm["truth"]``.""",
}
_LOAD_COUNTS = "adata = st.datasets.pbmc68k_counts()"
#: The statements that follow the import of sctopics.
_EXAMPLES = {
    "import": [],
    "counts": [_LOAD_COUNTS],
    "fit": [_LOAD_COUNTS, "st.tl.fit_topics(adata, 4)"],
    "groups": [_LOAD_COUNTS, 'st.tl.fit_groups(adata, "bulk_labels", key_added="topics")'],
    "abundance": [
        "import numpy as np",
        "adata = st.datasets.simulate_toy(600, 20, 3)",
        'adata.obs["sample"] = np.arange(600) % 6',
        'adata.obs["treated"] = adata.obs["sample"] >= 3',
        'st.tl.differential_abundance(adata, "treated", sample_key="sample", key="truth")',
    ],
}
_PLACEHOLDER_LINE = re.compile(r"^\$[\w.]+(, \$[\w.]+)*$", re.MULTILINE)


def fill_docstring[Function: Callable[..., object]](function: Function) -> Function:
    """Expand each docstring line that consists of placeholders, such as ``$key, $ax.panels``.

    ``$name`` or ``$name.variant`` becomes the entry of parameter `name`. ``$returns.variant`` and
    ``$examples.variant`` become the start of those sections. The lines below continue the text.
    """
    if function.__doc__:  # None under `python -OO`.
        function.__doc__ = _PLACEHOLDER_LINE.sub(
            lambda line: "\n".join(_expand_placeholder(name[1:]) for name in line[0].split(", ")),
            function.__doc__,
        )
    return function


def _expand_placeholder(placeholder: str) -> str:
    name, _, variant = placeholder.partition(".")
    if name == "returns":
        return f"Returns\n-------\n{_RETURNS[variant]}"
    if name == "examples":
        return "\n>>> ".join(["Examples\n--------", "import sctopics as st", *_EXAMPLES[variant]])
    return f"{name}\n    {_PARAMETERS[placeholder]}"
