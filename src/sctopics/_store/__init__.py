"""Read and write results. No other package knows their keys in an AnnData."""

# ruff: noqa: F401

from ._alignment import read_aligned
from ._columns import (
    check_anndata,
    get_gene_labels,
    load_into_memory,
    read_obs_column,
    read_obs_groups,
    read_var_column,
)
from ._fit import Batches, CountsSource, Fit, Posterior, UnmergedTopics, create_topics_table
from ._hashes import CountsDigest
from ._key_validation import check_writable, validate_result_key
from ._kinds import DEFAULT_KEY, EMBEDDINGS, get_embedding_key, get_result_key, list_fit_keys
from ._layout import read_fit, read_fit_id, write_fit, write_topics
from ._programs import Programs, build_programs_adata, read_programs
from ._results import StoredResult, read_result_warnings, resolve_result, store_result
from ._selection import find_selection, read_selection, write_selection
from ._topics import (
    append_topics,
    build_merge_matrix,
    check_label,
    check_labels,
    create_labelled_topics,
)
from ._writing import to_serializable, write_fields
