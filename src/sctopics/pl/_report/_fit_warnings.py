"""The report's fit-level warnings."""

from collections.abc import Iterator

from ..._arguments import format_names
from ._report_data import ReportData


def collect_fit_warnings(data: ReportData) -> Iterator[str]:
    """Yield one message per warning. Per-topic flags are on the cards."""
    fit, n_topics = data.fit, len(data.fit.ids)
    yield from data.stored_warnings
    if n_topics == 1:
        yield (
            f"There is only one topic, so this model finds no difference between the {data.unit}. "
            "Its genes are simply the most abundant ones."
        )
    if not fit.converged:
        yield "The fit stopped before it converged, so its topics may still change. Raise max_iter."
    if n_empty := data.adata.n_obs - data.n_cells:
        yield f"{n_empty:,} of the {data.unit} have no counts, and are left out."
    if fit.gene_probabilities is None:
        yield "This fit holds proportions only, so its topics have no genes of their own."
    if fit.batches is not None:
        yield (
            "The fit allows for batches. A change that all cells of a batch share is then in no "
            "topic, even if it is the effect of a treatment."
        )
    if fit.origin == "fitted" and len(unsupported := fit.params.get("unsupported_sets", ())):
        yield f"The data do not support the gene sets {format_names(unsupported)}."
    if data.selection is not None:
        recommended = int(data.selection["recommended"])
        if n_topics > recommended:
            yield (
                f"Held-out counts support {recommended} topics, and this fit has {n_topics}. "
                "Some of them may be noise, or parts of one program."
            )
        elif recommended == data.selection["table"]["n_topics"].max():
            yield "The largest number of topics that was tried did best, so there may be more."
    if data.expression and data.expression.entry["params"]["inference"] == "conditional":
        yield (
            "The genes were tested as if the topics were known and the noise were Poisson. "
            "That calls many genes even in pure noise."
        )
    for message in data.result_errors:
        yield f"A result is left out. {message}"
