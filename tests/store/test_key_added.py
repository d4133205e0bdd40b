"""A result replaces an previous one of its own kind, and nothing else."""

from functools import partial

import anndata as ad
import numpy as np
import pandas as pd
import pytest

import sctopics as st
from tests.helpers.simulated import simulate_mixtures

WRITERS = {
    "fit": partial(st.tl.fit_lda, n_topics=3),
    "check": st.tl.check_model,
    "de": partial(st.tl.differential_expression, n_draws=64),
    "da": partial(st.tl.differential_abundance, condition="group", sample_key="sample"),
    "embedding": partial(st.tl.embed, method="pca"),
}
DEFAULT_KEYS = {"fit": "topics", "check": "topics_check", "de": "topics_de", "da": "topics_da"}


@pytest.fixture(scope="module")
def analysed():
    adata = simulate_mixtures(60, 80)
    adata.obs["group"], adata.obs["sample"] = np.arange(60) % 2, np.arange(60) % 6
    for write in WRITERS.values():
        write(adata)
    st.tl.select_n_topics(adata, [1, 3, 5])
    adata.uns["notes"] = {"format": "free text"}
    adata.varm["scores"] = pd.DataFrame({"score": 1.0}, adata.var_names)
    return adata


@pytest.fixture
def adata(analysed):
    return analysed.copy()


@pytest.mark.parametrize("kind", WRITERS)
@pytest.mark.parametrize("name", [*DEFAULT_KEYS.values(), "select_n_topics", "topics_posterior"])
def test_key_added_overwrites_only_the_same_kind(adata, kind, name):
    previous = adata.uns.get(name)
    if DEFAULT_KEYS.get(kind) == name:
        WRITERS[kind](adata, key_added=name)
        assert adata.uns[name] is not previous
        return
    with pytest.raises(ValueError, match=r"would overwrite (a fit|the result of tl|a part of)"):
        WRITERS[kind](adata, key_added=name)
    assert adata.uns.get(name) is previous


@pytest.mark.parametrize(
    ("kind", "attribute", "name"),
    [
        *((kind, "uns", "notes") for kind in DEFAULT_KEYS),
        *((kind, "obsm", "true") for kind in ("fit", "check")),
        *((kind, "varm", "scores") for kind in ("fit", "check")),
    ],
)
def test_key_added_does_not_overwrite_user_entries(adata, kind, attribute, name):
    with pytest.raises(ValueError, match=rf"would overwrite adata.{attribute}\['{name}'\]"):
        WRITERS[kind](adata, key_added=name)


def test_every_fit_writer_validates_key_added(adata):
    for write in (
        partial(st.tl.fit_topics, n_topics=2),
        partial(st.tl.fit_poisson_nmf, n_topics=2),
        partial(st.tl.fit_groups, groupby="group"),
        partial(st.tl.add_fit, proportions=adata.obsm["true"]),
        partial(st.tl.project, reference=adata),
        partial(st.tl.merge_topics, topics=["k1", "k2"]),
        partial(st.tl.rename_topics, mapping={"k1": "T"}),
        st.tl.to_poisson,
        st.tl.to_multinomial,
    ):
        with pytest.raises(ValueError, match="would overwrite"):
            write(adata, key_added="true")


def test_tables_orphaned_by_concat_can_be_overwritten(adata):
    joined = ad.concat([adata[:30], adata[30:]], merge="same")
    assert "topics" not in joined.uns
    for write in WRITERS.values():
        write(joined)
    pd.testing.assert_frame_equal(st.get.check_model(joined).cells, st.get.check_model(adata).cells)


def test_reader_rejects_another_kind(adata):
    with pytest.raises(ValueError, match=r"holds no result of tl\.differential_abundance"):
        st.get.differential_abundance(adata, da_key="topics_de")
    with pytest.raises(ValueError, match="There is no fit under key='notes'"):
        st.get.summary(adata, key="notes")
