"""The ids and labels of topics."""

import re
from collections.abc import Iterable
from itertools import count

import numpy as np
import pandas as pd

from .._arguments import format_names
from .._core.types import Floats
from ._fit import create_topics_table
from ._palette import get_default_colors


def create_labelled_topics(names: Iterable[object]) -> pd.DataFrame:
    """Create a table of topics with these labels. A label such as "k3" is its topic's id too."""
    labels = [str(name) for name in names]
    unused_ids = (f"k{number}" for number in count(1) if f"k{number}" not in labels)
    ids = [label if re.fullmatch(r"k[1-9][0-9]*", label) else next(unused_ids) for label in labels]
    topics = create_topics_table(len(labels), labels).assign(id=ids)
    check_labels(topics)
    return topics


def append_topics(topics: pd.DataFrame, n_new: int) -> pd.DataFrame:
    """Append `n_new` topics with unused ids and colours."""
    used = {*"+".join(topics["id"]).split("+"), *topics["label"], *topics["colour"]}
    max_number = max(int(name[1:]) for name in used if re.fullmatch(r"k[0-9]+", name))
    ids = [f"k{max_number + number}" for number in range(1, n_new + 1)]
    colours = sorted(get_default_colors(len(topics) + n_new), key=used.__contains__)
    new_rows = pd.DataFrame({"id": ids, "label": ids, "colour": colours[:n_new]})
    return pd.concat([topics, new_rows], ignore_index=True)


def check_labels(topics: pd.DataFrame) -> None:
    """Raise if a label is duplicated, or is the id of another topic."""
    labels = topics["label"]
    is_ambiguous = labels.duplicated() | (labels.isin(topics["id"]) & (labels != topics["id"]))
    if is_ambiguous.any():
        raise ValueError(
            f"Two topics would have the id or label {format_names(labels[is_ambiguous].unique())}. "
            "Give each topic a unique label, or combine them with tl.merge_topics."
        )


def check_label(label: object) -> str:
    """Return the label, or raise if it is not a non-blank string."""
    if not isinstance(label, str) or not label.strip():
        raise ValueError(f"A topic's label must be a non-blank string, got {label!r}.")
    return str(label)


def build_merge_matrix(old_ids: list[str], new_ids: list[str]) -> Floats:
    """Return the old x new indicator matrix of which topics were merged into which."""
    old_sets, new_sets = ([set(name.split("+")) for name in ids] for ids in (old_ids, new_ids))
    return np.array([[old <= new for new in new_sets] for old in old_sets], dtype=np.float64)
