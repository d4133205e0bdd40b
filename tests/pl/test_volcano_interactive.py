import shutil
import sys
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import pytest

import sctopics as st
from tests.helpers.plotting import SPECIAL_LABELS, add_de_result, create_fitted_adata

pytest.importorskip("plotly")

NAMES = [*SPECIAL_LABELS, "细胞, %{x}", '<a href="#">CD3E</a>']


@pytest.fixture(scope="module")
def adata():
    adata = create_fitted_adata(n_genes=len(NAMES), labels=["</title><i>$a$</i> 细胞"])
    adata.var["symbol"] = NAMES
    lfc = np.arange(1.0, len(NAMES) + 1)
    return add_de_result(adata, lfc=lfc, z=-(lfc**2), lfsr=0.004)


@pytest.fixture(scope="module")
def browser():
    api = pytest.importorskip("playwright.sync_api")
    if (chromium := shutil.which("chromium")) is None:
        pytest.skip("needs chromium on the PATH")
    with api.sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=chromium, args=["--enable-unsafe-swiftshader"]
        )
        yield browser
        browser.close()


@pytest.fixture(scope="module")
def page(browser, adata, tmp_path_factory):
    path = tmp_path_factory.mktemp("page") / "volcano.html"
    st.pl.volcano_interactive(adata, "k1", path=path, gene_symbols="symbol", ymax=70)
    page = browser.new_context(offline=True).new_page()
    errors = []
    page.on("pageerror", lambda error: errors.append(error))
    page.on("request", lambda request: request.url == path.as_uri() or errors.append(request.url))
    page.goto(path.as_uri())
    page.get_by_role("searchbox").wait_for()
    yield page
    assert not errors


def search_genes(page, query):
    page.get_by_role("searchbox").fill(query)
    return page.locator(".annotation-text").all_text_contents()


def read_hover_text(page, x, height):
    position_script = """([x, y]) => {
        const plot = document.getElementById("volcano"), box = plot.getBoundingClientRect();
        const {xaxis, yaxis} = plot._fullLayout;
        return [box.x + xaxis._offset + xaxis.d2p(x), box.y + yaxis._offset + yaxis.d2p(y)];
    }"""
    page.mouse.move(*page.evaluate(position_script, [x, height]))
    page.locator(".hovertext", has_text=f"log2 fold change: {x}").wait_for()
    lines = page.locator(".hovertext .line").all_text_contents()
    return [line.replace("\N{MINUS SIGN}", "-") for line in lines]


def test_title_is_literal(page):
    assert page.title() == page.locator(".gtitle").text_content() == "</title><i>$a$</i> 细胞"


def test_hover_shows_literal_name_and_statistics(page):
    for x, name in enumerate(NAMES, start=1):
        lines = read_hover_text(page, x, min(x, 70**0.5))
        assert lines[:2] == [name, f"gene{x - 1}"]
        assert {f"z-score: -{x**2}", "lfsr: 0.004"} <= set(lines)
        assert ("capped: |z| > 70" in lines) == (x**2 > 70)


def test_search_matches_literal_names(page):
    for name in NAMES:
        assert search_genes(page, name) == [name]


def test_search_accepts_substrings_ids_and_lists(page):
    assert search_genes(page, "t/n") == ["T/NK"]
    annotation = page.evaluate("document.getElementById('volcano').layout.annotations[0]")
    assert (annotation["x"], annotation["y"]) == (5, 5)
    assert search_genes(page, "GENE1, gene4") == ["T/NK", "_first"]
    assert search_genes(page, "nothing") == []
    assert page.locator("output").text_content() == "0 found"
    assert search_genes(page, "") == []


def test_annotations_do_not_overlap(page):
    assert len(search_genes(page, "gene")) == len(NAMES)
    boxes = [element.bounding_box() for element in page.locator(".annotation-text").all()]
    assert all(upper["y"] + upper["height"] <= lower["y"] for upper, lower in pairwise(boxes))


def test_notebook_output_includes_search(adata, browser, monkeypatch):
    outputs = []
    shell = SimpleNamespace(kernel=object())
    display = SimpleNamespace(display_html=lambda text, raw: outputs.append(text))
    monkeypatch.setitem(sys.modules, "IPython", SimpleNamespace(get_ipython=lambda: shell))
    monkeypatch.setitem(sys.modules, "IPython.display", display)
    assert st.pl.volcano_interactive(adata, "k2") is None
    page = browser.new_context(offline=True).new_page()
    page.set_content(outputs[0])
    assert search_genes(page.frame_locator("iframe"), "gene3") == ["gene3"]


def test_figure_data_match_table(adata):
    figure = st.pl.volcano_interactive(adata, "k2", y="null_rate", width=400, show=False)
    table = adata.uns["topics_de"]["table"].query("topic == 'k2'")
    np.testing.assert_allclose(figure.data[0].x, table["lfc"])
    np.testing.assert_allclose(10 ** figure.data[0].y, table["null_rate"])
    axis = figure.layout.yaxis
    np.testing.assert_allclose(10 ** np.array(axis.tickvals), list(map(float, axis.ticktext)))
    assert figure.layout.width == 400


def test_errors_name_the_remedy_and_write_nothing(adata, tmp_path, monkeypatch):
    path = tmp_path / "volcano.html"
    with pytest.raises(ValueError, match=r"Run tl\.differential_expression"):
        st.pl.volcano_interactive(create_fitted_adata(), "k1", path=path)
    with pytest.raises(ValueError, match="topic must be a single"):
        st.pl.volcano_interactive(adata, ["k1", "k2"], path=path)
    monkeypatch.setitem(sys.modules, "plotly.graph_objects", None)
    with pytest.raises(ImportError, match="'plotly' extra"):
        st.pl.volcano_interactive(adata, "k1", path=path)
    assert not path.exists()
