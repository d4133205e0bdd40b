"""Build the report's card for each topic."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import matplotlib.pyplot as plt
import pandas as pd
from matplotlib.colors import to_hex

from ... import get
from ...get._differential_expression import describe_threshold, mask_significant, read_de_table
from .._differential_abundance import differential_abundance
from .._embedding import embedding
from .._trend import trend
from .._volcano import volcano
from ._figures import EmbeddedImage, SectionTiles, draw_section_tiles, encode_plot
from ._report_data import ReportData

_MAX_GENES = 20
_MAX_GROUPS = 8
_MAX_GENE_SETS = 3
_MAX_TESTS = 8
# A card's small figures are illegible with more curves or rows than this.
_MAX_CURVES = 10
_MAX_ROWS = 12
# A group is dominant if its mean proportion exceeds this fraction of the highest group mean.
_DOMINANT_FRACTION = 0.5
_SIGNIFICANCE_LEVEL = 0.05


class GroupMeans(NamedTuple):
    """The name, mean proportion and cell count of the top groups of one obs column."""

    column: str
    rows: list[tuple[str, float, int]]
    n_groups: int


@dataclass
class TopicCard:
    """The report's content for one topic."""

    label: str
    colour: str
    #: The topic's row of `get.topic_quality`.
    quality: dict[Any, Any]
    genes: list[str] = field(default_factory=list)
    group_means: list[GroupMeans] = field(default_factory=list)
    tiles: SectionTiles | None = None
    proportion_images: list[EmbeddedImage] = field(default_factory=list)
    volcano: EmbeddedImage | None = None
    #: Why differential expression has no result for this topic.
    untested_reason: str = ""
    #: The rows of `get.differential_abundance` with the lowest p-values, and the total row count.
    tests: list[dict[Any, Any]] = field(default_factory=list)
    n_tests: int = 0
    abundance_image: EmbeddedImage | None = None
    #: The rows of `get.annotate_topics` in which ``clear`` is True.
    gene_sets: list[dict[Any, Any]] = field(default_factory=list)

    @property
    def significant_tests(self) -> list[dict[Any, Any]]:
        """The `tests` whose adjusted p-value is below the significance level."""
        return [test for test in self.tests if test["padj"] < _SIGNIFICANCE_LEVEL]

    @property
    def max_group_mean(self) -> float:
        """The proportion that corresponds to a full-width bar."""
        return max(mean for means in self.group_means for _, mean, _ in means.rows) or 1

    @property
    def dominant_groups(self) -> list[str]:
        """The joined names of the dominant groups, for each column that has only a few."""
        descriptions = []
        for _, rows, n_groups in self.group_means:
            names = [name for name, mean, _ in rows if mean > _DOMINANT_FRACTION * rows[0][1]]
            if 0 < len(names) <= min(3, n_groups // 2):
                descriptions.append(", ".join(names))
        return descriptions


def build_cards(data: ReportData) -> list[TopicCard]:
    """Collect each topic's genes, figures and tests."""
    colours, quality_rows = map(to_hex, data.fit.topics["colour"]), data.quality.to_dict("records")
    cards = list(map(TopicCard, data.fit.labels, colours, quality_rows, strict=True))
    _add_genes(data, cards)
    _add_group_means(data, cards)
    with plt.rc_context({"figure.figsize": (4, 3.4)}):
        _add_proportion_images(data, cards)
        if data.expression is not None:
            _add_volcano_plots(data, cards, data.expression.name)
        if data.abundance is not None:
            _add_abundance_tests(data, cards, data.abundance.name)
    return cards


def _add_genes(data: ReportData, cards: list[TopicCard]) -> None:
    if data.fit.gene_probabilities is not None:
        genes = get.top_genes(data.adata, _MAX_GENES, key=data.key, gene_symbols=data.gene_symbols)
        for card in cards:
            card.genes = genes[card.label].dropna().tolist()
    if data.annotation is not None:
        table = get.annotate_topics(data.adata, key=data.key, annotation_key=data.annotation.name)
        for card in cards:
            rows = table[table["clear"] & (table["topic"] == card.label)]
            card.gene_sets = rows[:_MAX_GENE_SETS].to_dict("records")


def _add_group_means(data: ReportData, cards: list[TopicCard]) -> None:
    for column, groups in data.groupings.items():
        grouped = pd.DataFrame(data.fit.proportions).groupby(groups, observed=True)
        means, cell_counts = grouped.mean().dropna(), grouped[0].count().to_dict()
        for index, card in enumerate(cards):
            top_means = means[index].nlargest(_MAX_GROUPS)
            rows = [(str(name), mean, cell_counts[name]) for name, mean in top_means.items()]
            card.group_means.append(GroupMeans(column, rows, len(means)))


def _add_proportion_images(data: ReportData, cards: list[TopicCard]) -> None:
    if data.sections:
        for card, tiles in zip(cards, draw_section_tiles(data), strict=True):
            card.tiles = tiles
    n_groups = {name: len(groups.categories) for name, groups in data.groupings.items()}
    n_groups.pop(str(data.along), None)
    groupby = next((name for name in n_groups if n_groups[name] <= _MAX_CURVES), None)
    for card in cards:
        options: dict[str, Any] = {"key": data.key, "topics": card.label, "show": False}
        if data.basis is not None and not data.sections:
            plot = embedding(data.adata, data.basis, title="", vmax=1, **options)
            card.proportion_images.append(encode_plot(plot, "Its proportion in each cell."))
        if data.along is not None:
            options |= {"groupby": groupby, "sample_key": data.sample_key, "panels": "topics"}
            plot = trend(data.adata, data.along, **options)
            caption = f"Its mean along {data.along}, with {data.band_description}."
            card.proportion_images.append(encode_plot(plot, caption))


def _add_volcano_plots(data: ReportData, cards: list[TopicCard], de_key: str) -> None:
    keys: dict[str, Any] = {"key": data.key, "de_key": de_key}
    baselines = {"null": f"all {data.unit}", "least_extreme": "the closest other topic"}
    for card in cards:
        # The null contrast also includes upregulated genes that other topics share.
        result = read_de_table(data.adata, card.label, prefer_null=True, **keys)
        table = result.table
        if card.label in result.untested_reasons or table["z"].isna().all():
            card.untested_reason = result.untested_reasons.get(card.label, "it is the reference")
            continue
        options: Any = keys | {"gene_symbols": data.gene_symbols, "contrast": result.contrast}
        plot = volcano(data.adata, card.label, n_labels=12, title="", show=False, **options)
        n_upregulated = (mask_significant(table) & (table["lfc"] > 0)).sum()
        baseline = baselines.get(result.contrast, result.reference)
        threshold = describe_threshold(table)
        caption = f"Genes upregulated against {baseline}: {n_upregulated:,} ({threshold})."
        card.volcano = encode_plot(plot, caption)


def _add_abundance_tests(data: ReportData, cards: list[TopicCard], da_key: str) -> None:
    keys: dict[str, Any] = {"key": data.key, "da_key": da_key}
    table = get.differential_abundance(data.adata, **keys)
    n_conditions = table["condition"].nunique() + 1
    for card in cards:
        tests = table[table["topic"] == card.label].sort_values("pvalue", kind="stable")
        card.tests, card.n_tests = tests[:_MAX_TESTS].to_dict("records"), len(tests)
        if groups := list(tests["group"].unique()[: _MAX_ROWS // n_conditions]):
            plot = differential_abundance(data.adata, card.label, groups=groups, show=False, **keys)
            card.abundance_image = encode_plot(plot, "Each dot is a sample.")
