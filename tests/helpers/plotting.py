"""Test data with known values for plots, and functions that inspect figures."""

from itertools import combinations

import anndata as ad
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from matplotlib.colors import to_hex
from matplotlib.text import Text

import sctopics as st
from sctopics import _store

SPECIAL_LABELS = [
    "$5 to $x_1^$",
    "_first",
    "<b>bold</b>",
    "</script>",
    "T/NK",
    r"a\$b &amp; c",
    "β Жук",
]


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


def create_fitted_adata(n_cells=120, n_topics=3, n_groups=3, n_genes=40, labels=None):
    """Counts drawn from a stored fit, with obs["group"], var["symbol"] and obsm["X_umap"]."""
    rng = np.random.default_rng(0)
    proportions = rng.dirichlet(np.linspace(1, 0.3, n_topics), n_cells)
    genes = rng.dirichlet(np.ones(n_genes), n_topics).T
    adata = ad.AnnData(rng.poisson(200 * proportions @ genes.T).astype(np.float32))
    adata.obs_names = [f"cell{cell}" for cell in range(n_cells)]
    adata.var_names = [f"gene{gene}" for gene in range(n_genes)]
    adata.var["symbol"] = adata.var_names.str.upper()
    names = [f"group {number}" for number in range(n_groups, 0, -1)]
    adata.obs["group"] = pd.Categorical.from_codes(np.arange(n_cells) % n_groups, names)
    adata.obsm["X_umap"] = rng.normal(size=(n_cells, 2))
    st.tl.add_fit(adata, proportions, gene_probabilities=genes)
    if labels is not None:
        st.tl.rename_topics(adata, {f"k{k + 1}": label for k, label in enumerate(labels)})
    return adata


def clear_first_cell(adata):
    """Set the first cell's counts to 0 and its proportions to NaN."""
    proportions = adata.obsm["topics"].to_numpy().copy()
    proportions[0] = np.nan
    adata.X[0] = 0
    st.tl.add_fit(adata, proportions, gene_probabilities=adata.varm["topics"].to_numpy())
    return adata


def add_de_result(adata, *, shrunk=True, **columns):
    """Store a differential expression table, with random values for columns not in `columns`."""
    rng = np.random.default_rng(1)
    ids = list(adata.obsm["topics"])
    size = len(ids) * adata.n_vars
    lfc = rng.normal(size=size)
    z = lfc * rng.gamma(2, 2, size)
    table = {
        "gene": pd.Categorical(np.tile(adata.var_names, len(ids))),
        "topic": pd.Categorical(np.repeat(ids, adata.n_vars), ids),
        "versus": pd.Categorical(["null"] * size),
        "lfc": lfc,
        "z": z,
        "lower": lfc - 0.25,
        "upper": lfc + 0.25,
        "rate": 10 ** rng.uniform(-5, -2, size),
        "null_rate": 10 ** rng.uniform(-5, -2, size),
    }
    table |= {"lfsr": 0.5 * np.exp(-(z**2) / 2)} if shrunk else {}
    table |= {name: np.resize(values, size) for name, values in columns.items()}
    entry = {"params": {"contrast": "null", "use_raw": False}, "table": pd.DataFrame(table)}
    _store.store_result(adata, "tl.differential_expression", entry, key="topics", name="topics_de")
    return adata


def create_many_groups(n_topics):
    """Return 40 groups with long names, one singleton group, missing labels and an empty cell."""
    adata = clear_first_cell(create_fitted_adata(800, n_topics))
    names = [f"CD4-positive, alpha-beta memory T cell, subset {number}" for number in range(40)]
    codes = np.concatenate([[5, 0, -1, -1], 1 + np.arange(796) ** 2 // 16300])
    adata.obs["group"] = pd.Categorical.from_codes(codes, names)
    labels = {f"k{k}": f"Interferon-stimulated program number {k}" for k in (1, n_topics)}
    st.tl.rename_topics(adata, labels)
    return adata


def get_text_boxes(figure):
    """Draw the figure, and return the bounding box of each Text that was drawn."""
    boxes = {}
    draw = Text.draw

    def record_bbox(text, renderer):
        draw(text, renderer)
        if text.get_visible() and text.get_text():
            boxes[text] = Text.get_window_extent(text, renderer)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Text, "draw", record_bbox)
        figure.canvas.draw()
    return boxes


def assert_legible(figure):
    """Assert that no text is clipped by the figure or overlaps another. Return the strings."""
    boxes = get_text_boxes(figure)
    assert boxes
    bounds = figure.bbox.padded(0.5)
    clipped = [t for t, box in boxes.items() if not all(bounds.contains(*p) for p in box.corners())]
    assert not clipped
    inner = {text: box.padded(-0.5) for text, box in boxes.items()}
    assert not [(a, b) for a, b in combinations(inner, 2) if inner[a].overlaps(inner[b])]
    return [text.get_text() for text in boxes]


def assert_literal_text(figure, names):
    """Assert that each of `names` is drawn, with mathtext and TeX disabled."""
    texts = [text for text in get_text_boxes(figure) if text.get_text() in names]
    assert {text.get_text() for text in texts} == set(names)
    assert not any(text.get_parse_math() or text.get_usetex() for text in texts)


def get_strings(texts):
    return [text.get_text() for text in texts]


def get_face_color(collection):
    return to_hex(collection.get_facecolor()[0])
