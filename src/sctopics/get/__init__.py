"""Tables and values read from a fit."""

from ._annotate_topics import annotate_topics
from ._check_model import check_model
from ._compare_fits import compare_fits
from ._differential_abundance import differential_abundance
from ._differential_expression import differential_expression
from ._expected_counts import expected_counts
from ._gene_scores import gene_scores
from ._loglik import deviance, loglik
from ._match_topics import match_topics
from ._programs import programs
from ._summary import summary
from ._top_genes import top_genes
from ._topic_quality import topic_quality
from ._topics_adata import topics_adata
from ._without_counts import without_counts

__all__ = [
    "annotate_topics",
    "check_model",
    "compare_fits",
    "deviance",
    "differential_abundance",
    "differential_expression",
    "expected_counts",
    "gene_scores",
    "loglik",
    "match_topics",
    "programs",
    "summary",
    "top_genes",
    "topic_quality",
    "topics_adata",
    "without_counts",
]
