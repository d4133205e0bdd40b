import re
import shutil
from html import unescape

import matplotlib.pyplot as plt
import numpy as np
import pytest
from anndata import AnnData

import sctopics as st
from sctopics._store import read_fit
from sctopics.pl._default_columns import (
    find_default_groupings,
    find_sample_column,
    find_time_column,
)
from tests.helpers.plotting import clear_first_cell, close_figures, create_fitted_adata  # noqa: F401

MARKUP = ["</title><script>x=1</script>", '"><img src=x onerror=x=1>', "{{ 7*7 }} &amp; $a_$ Жук"]
LONG_NAME = "unbroken" * 12


def read_page_text(path):
    """Return the text of the page's body, without tags."""
    body = path.read_text("utf-8").partition("<body>")[2]
    return " ".join(unescape(re.sub(r"<[^>]*>", " ", body)).split())


@pytest.fixture(scope="module")
def analysed():
    """Two topics, of which treatment raises the first, with markup in every kind of name."""
    adata, rng = create_fitted_adata(240, 2, n_genes=12), np.random.default_rng(0)
    sample = np.arange(240) % 8
    proportion = rng.beta(np.where(sample < 4, 2, 6), 4)
    genes = np.kron(np.eye(2), np.arange(6.0, 0, -1)[:, None]) + 0.01
    genes /= genes.sum(axis=0)
    proportions = np.column_stack([proportion, 1 - proportion])
    adata.X = rng.poisson(300 * proportions @ genes.T).astype(np.float32)
    adata.var_names = [*MARKUP, LONG_NAME, *adata.var_names[4:]]
    adata.obs["sample"] = sample
    adata.obs[MARKUP[1]] = np.where(sample < 4, MARKUP[0], MARKUP[2])
    adata.obs["time"] = rng.random(240)
    st.tl.add_fit(adata, proportions, gene_probabilities=genes)
    st.tl.rename_topics(adata, {"k1": MARKUP[0], "k2": LONG_NAME})
    st.tl.differential_expression(adata)
    st.tl.differential_abundance(adata, MARKUP[1], sample_key="sample")
    return adata


@pytest.fixture(scope="module")
def page(analysed, tmp_path_factory):
    api = pytest.importorskip("playwright.sync_api")
    if (chromium := shutil.which("chromium")) is None:
        pytest.skip("needs chromium on the PATH")
    path = tmp_path_factory.mktemp("report") / "report.html"
    st.pl.report(analysed, path, title=MARKUP[0])
    with api.sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium)
        page, unexpected_events = browser.new_context(offline=True).new_page(), []
        page.on("console", lambda message: unexpected_events.append(message.text))
        page.on(
            "request",
            lambda request: request.url == path.as_uri() or unexpected_events.append(request.url),
        )
        page.goto(path.as_uri())
        yield page
        browser.close()
    assert not unexpected_events


def test_user_text_is_escaped(page):
    assert page.title() == page.locator("h1").inner_text() == MARKUP[0]
    assert page.locator("article h3").all_text_contents() == [f"{MARKUP[0]} k1", f"{LONG_NAME} k2"]
    assert set(page.locator("#topic-1 li").all_inner_texts()[:6]) >= {*MARKUP, LONG_NAME}
    assert MARKUP[1] in page.locator(".methods").inner_text()
    assert page.locator("script, [onerror], img:not([src^='data:image/'])").count() == 0


def test_card_shows_its_topic_statistics(page, analysed):
    tests = st.get.differential_abundance(analysed)
    means = analysed.obsm["topics"].groupby(analysed.obs[MARKUP[1]]).mean()
    for index, (topic, direction) in enumerate([("k1", "up"), ("k2", "down")]):
        card = page.locator("article").nth(index)
        assert f"{tests['effect'][index]:+.3g} (" in card.locator(".significant").inner_text()
        for group, mean in means[topic].items():
            assert f"{mean:.0%}" in card.locator(".bars tr", has_text=group).inner_text()
        # A volcano plot, the embedding, the trend and the samples.
        assert card.locator("img").count() == 4
        change = f"{direction} {2 ** abs(tests['effect'][index]):.1f}-fold in {MARKUP[2]}"
        assert change in page.locator(".summary tbody tr").nth(index).inner_text()


@pytest.mark.parametrize("width", [360, 1366])
def test_page_fits_viewport_width(page, width):
    page.set_viewport_size({"width": width, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 200)")
    page.locator(".summary a").last.click()
    assert abs(page.locator("#topic-2").bounding_box()["y"]) < 2


def test_outdated_results_and_empty_cells_are_warned_about(analysed, tmp_path):
    adata = analysed.copy()
    del adata.obsm["X_umap"], adata.obs["time"]
    clear_first_cell(adata)
    st.pl.report(adata, tmp_path / "r.html", groupby=[])
    text = read_page_text(tmp_path / "r.html")
    assert "1 of the cells have no counts" in text
    assert "Run tl.differential_expression again" in text
    assert "Run tl.differential_abundance again" in text
    assert "For differential" not in text


@pytest.mark.parametrize(
    ("fit", "sentence"),
    [
        (lambda adata: st.tl.fit_topics(adata, 2, key_added="f"), "The estimator was robust"),
        (
            lambda adata: st.tl.fit_topics(adata, 2, estimator="mle", key_added="f"),
            "by maximum likelihood",
        ),
        (lambda adata: st.tl.fit_lda(adata, 2, key_added="f"), "Latent Dirichlet allocation"),
        (
            lambda adata: st.tl.fit_poisson_nmf(adata, 2, key_added="f"),
            "Poisson factorisation with 2",
        ),
        (lambda adata: st.tl.fit_groups(adata, "group", key_added="f"), "Each group of group"),
        (lambda adata: st.tl.project(adata, adata.copy(), key_added="f"), "a reference's 2 topics"),
        (
            lambda adata: st.tl.add_fit(adata, adata.obsm["topics"], key_added="f"),
            "proportions only",
        ),
    ],
)
def test_the_methods_describe_the_fit_that_was_run(fit, sentence, tmp_path):
    adata = create_fitted_adata(n_topics=2)
    del adata.obsm["X_umap"]
    fit(adata)
    st.pl.report(adata, tmp_path / "r.html", key="f")
    assert sentence in read_page_text(tmp_path / "r.html")


def test_single_topic_fit_has_a_warning(tmp_path):
    adata = AnnData(np.random.default_rng(0).poisson(3, (200, 50)))
    st.tl.fit_topics(adata)
    st.pl.report(adata, tmp_path / "r.html")
    text = read_page_text(tmp_path / "r.html")
    assert "chosen from the data: held-out counts support 1." in text
    assert "finds no difference between the cells" in text


def test_each_card_shows_each_section(tmp_path):
    adata = create_fitted_adata(n_topics=2)
    adata.obs["section"] = np.repeat(["left", "right"], 60)
    adata.obsm["spatial"] = np.column_stack(np.divmod(np.arange(120) % 60, 8))
    user_figure = plt.figure()
    st.pl.report(adata, tmp_path / "r.html", groupby=[])
    assert read_page_text(tmp_path / "r.html").count("% left right") == 2
    assert plt.get_fignums() == [user_figure.number]


def test_default_columns_are_ranked_by_name_and_explained_variance():
    adata = create_fitted_adata()
    main = adata.obsm["topics"].to_numpy().argmax(axis=1)
    adata.obs["Donor_ID"] = adata.obs["patient"] = np.repeat(list("abcd"), 30)
    adata.obs["state"] = np.where(main == 0, "on", "off")
    adata.obs["barcode"] = adata.obs_names
    adata.obs["n_peaks"] = main
    adata.obs["percentage"] = adata.obs["dpt_pseudotime"] = np.linspace(0, 1, 120)
    fit = read_fit(adata, "topics")
    assert find_default_groupings(adata, fit) == ["state", "group", "Donor_ID"]
    adata.obs["CellType"] = np.tile(["B", "T"], 60)
    assert find_default_groupings(adata, fit)[0] == "CellType"
    assert (find_sample_column(adata), find_time_column(adata)) == ("Donor_ID", "dpt_pseudotime")


def test_interrupted_report_preserves_existing_file(tmp_path, monkeypatch):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    (path := tmp_path / "r.html").write_text("earlier")
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", interrupt)
    with pytest.raises(KeyboardInterrupt):
        st.pl.report(create_fitted_adata(), path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["earlier"]
    assert not plt.get_fignums()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"path": "missing/r.html"}, "existing directory"),
        ({"groupby": "nothing"}, "no column 'nothing'"),
        ({"de_key": "nothing"}, "Run tl.differential_expression"),
        ({"along": "group"}, "must hold numbers"),
    ],
)
def test_invalid_arguments_write_no_file(options, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match=message):
        st.pl.report(create_fitted_adata(), **{"path": "r.html"} | options)
    assert not list(tmp_path.iterdir())


def test_card_lists_only_its_clear_gene_sets(tmp_path):
    pytest.importorskip("decoupler")
    adata = create_fitted_adata(n_topics=2, n_genes=600)
    del adata.obsm["X_umap"]
    gene_sets = {
        "<markers>": st.get.top_genes(adata, 12)["k2"].tolist(),
        "other": adata.var_names[::40],
    }
    st.tl.annotate_topics(adata, gene_sets, rename=False)
    st.pl.report(adata, tmp_path / "r.html", groupby=[])
    _, first, second = read_page_text(tmp_path / "r.html").split("All topics")
    assert "Gene sets" not in first
    assert re.findall(r"(\S+) has (\d+) of the top", second) == [("<markers>", "12")]
    assert "scored against 2 gene sets" in second


def test_trend_bands_use_sample_key(tmp_path, monkeypatch):
    adata, bands = create_fitted_adata(n_topics=2), []
    del adata.obsm["X_umap"]
    adata.obs["well"], adata.obs["day"] = np.arange(120) % 6, np.arange(120) % 3
    monkeypatch.setattr(
        "matplotlib.axes.Axes.fill_between", lambda _, *band, **__: bands.append(np.array(band))
    )
    st.pl.trend(adata, "day", sample_key="well", show=False)
    st.pl.report(adata, tmp_path / "r.html", sample_key="well", groupby=[])
    expected, overview, cards = np.split(np.array(bands), 3)
    np.testing.assert_allclose(overview, expected)
    np.testing.assert_allclose(cards, expected)


def test_report_and_summary_show_stored_warnings_of_current_results(analysed, tmp_path):
    adata = analysed.copy()
    del adata.obsm["X_umap"], adata.obs["time"], adata.uns["topics_de"]
    adata.uns["topics"]["params"]["warnings"] = ["First <warning>."]
    adata.uns["topics_da"]["params"]["warnings"] = np.array(["Second (warning)."], object)
    st.pl.report(adata, tmp_path / "r.html", groupby=[])
    assert read_page_text(tmp_path / "r.html").count("First <warning>. Second (warning).") == 1
    assert str(st.get.summary(adata)).endswith("First <warning>.\ntopics_da: Second (warning).")
    assert st.get.summary(adata[1:]).warnings == ["First <warning>."]
