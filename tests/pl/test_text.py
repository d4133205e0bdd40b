import warnings
from io import BytesIO

import matplotlib as mpl
import pytest
from matplotlib import font_manager

import sctopics as st
from sctopics.pl._text import get_literal_style
from tests.helpers.plotting import assert_literal_text, close_figures, create_fitted_adata  # noqa: F401


@pytest.mark.parametrize("file_format", ["png", "pdf", "svg"])
def test_non_latin_labels_are_saved_whatever_fonts_are_installed(file_format):
    labels = ["细胞", "세포", "कोशिका", "خلية", "🧬"]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from font")
        figure = st.pl.structure(create_fitted_adata(n_topics=5, labels=labels), show=False).figure
        figure.savefig(BytesIO(), format=file_format)
        assert_literal_text(figure, labels)


def test_glyphs_missing_from_selected_font_use_bundled_fallback():
    # cmss10 has no Cyrillic glyphs, and a missing glyph would raise a warning.
    with mpl.rc_context({"font.family": ["cmss10"]}):
        ax = st.pl.structure(create_fitted_adata(labels=["Жук"]), show=False)
        assert_literal_text(ax.figure, ["Жук"])


def test_installed_cjk_font_is_used_only_for_cjk_labels(monkeypatch):
    monkeypatch.setattr(font_manager, "get_font_names", lambda: ["Arial", "Microsoft YaHei"])
    assert get_literal_style("细胞")["fontfamily"][-1] == "Microsoft YaHei"
    assert "Microsoft YaHei" not in get_literal_style("lfsr ≥ 0.05")["fontfamily"]
