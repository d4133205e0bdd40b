"""Motif enrichment in a topic's differentially accessible regions."""

import os
import shlex
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from anndata import AnnData
from numpy.typing import ArrayLike

from .._arguments import check_choice, check_number, format_names
from .._core.progress import logger
from .._core.types import Integers, Mask
from .._docstrings import fill_docstring
from .._store import get_gene_labels, read_var_column
from ..get._differential_expression import MAX_SIGNIFICANT_LFSR, Contrast, read_de_table
from ._homer import run_homer

# The last two numbers are the coordinates, so the contig may hold any of the separators.
_REGION = r"^(.+)[:_-]([0-9]+)[_-]([0-9]+)$"
#: A motif in 10% of the regions is detectable in hundreds of regions, but not in tens.
_TARGET_N_REGIONS, _MIN_N_REGIONS = 500, 100
#: Above this lfsr a region's positive sign is probably wrong, so it would dilute the enrichment.
_MAX_RELAXED_LFSR = 0.5


@fill_docstring
def motif_enrichment(
    adata: AnnData,
    topic: str,
    *,
    genome: str | os.PathLike[str],
    max_lfsr: float | None = None,
    select: Callable[[pd.DataFrame], ArrayLike] | None = None,
    positions: Sequence[str] | None = None,
    one_based: bool = False,
    background: str = "genome",
    options: str | Sequence[str] = "-len 8,10,12 -size 200 -mis 2 -S 25 -p 1 -h",
    executable: str | os.PathLike[str] = "findMotifsGenome.pl",
    output_dir: str | os.PathLike[str] | None = None,
    key: str = "topics",
    de_key: str | None = None,
    contrast: Contrast | None = None,
) -> pd.DataFrame:
    """Run HOMER on the regions that are more accessible in a topic.

    HOMER and the genome must be installed. `adata` is not changed.

    Parameters
    ----------
    adata
        Holds a fit to counts in regions, and its differential expression.
    topic
        The topic's id or label.
    genome
        A genome that HOMER has installed, such as ``"hg38"``, or the path of a FASTA file.
    max_lfsr
        Regions are selected if their ``lfc`` is positive and their ``lfsr`` is below this. By
        default it is 0.05, and is raised as far as 0.5 if that is needed to reach 500 regions.
    select
        Selects the regions instead. It gets the topic's table of differential expression, with
        two more columns: ``rank`` (1 for the largest ``lfc``) and ``quantile`` (1.0 for the
        largest). It returns a mask, as ``lambda table: table["rank"] <= 2000`` does.
    positions
        The columns of ``var`` with the chromosome, start and end. By default these are read from
        names such as ``chr1:100-200``, ``1-100-200`` or ``chr1_100_200``.
    one_based
        Whether a chromosome's first base is 1, as in GRanges. By default it is 0 and ends are
        exclusive, as in BED files and Cell Ranger's peaks.
    background
        ``"genome"`` lets HOMER draw genomic regions of matching GC content. ``"regions"`` uses
        the tested regions that were not selected.
    options
        HOMER's options, in place of the default ones.
    executable
        The name or path of ``findMotifsGenome.pl``.
    output_dir
        A directory in which to keep the BED files, HOMER's log and all its results.
    $key, $de_key
    contrast
        As in :func:`sctopics.get.differential_expression`. By default ``"null"``, which selects
        all of the topic's accessible regions, or ``"topic"`` if the test had a reference.

    $returns.table
        HOMER's known motifs, best first: ``motif``, ``consensus``, ``pvalue``, ``log_pvalue``
        (natural), ``qvalue``, and the sequences that contain the motif, as ``n_targets``,
        ``target_percent``, ``n_background`` and ``background_percent``.

    Raises
    ------
    ValueError
        If the topic could not be tested, or the default selection has under 100 regions.
    FileNotFoundError
        If HOMER is not installed.
    RuntimeError
        If HOMER fails. The message quotes its output.

    $examples.import
    >>> motifs = st.tl.motif_enrichment(peaks, "k2", genome="hg38")  # doctest: +SKIP
    """
    check_choice("background", background, ("genome", "regions"))
    if max_lfsr is not None:
        max_lfsr = check_number("max_lfsr", max_lfsr, high=1, closed=True)
    if not isinstance(topic, str):
        raise ValueError(f"topic must be one id or label, such as 'k1', got {topic!r}.")
    stored = read_de_table(adata, topic, key, de_key, contrast, prefer_null=True)
    table = stored.table
    if reason := stored.untested_reasons.get(table["topic"].cat.categories[0]):
        raise ValueError(f"Topic {topic!r} was not tested: {reason}. Fit fewer topics.")
    selected = _select_regions(table, topic, max_lfsr, select)
    if background == "regions" and selected.all():
        raise ValueError("Every region is selected, which leaves none for background='regions'.")
    to_bed = partial(
        _build_bed_table, adata, positions=positions, one_based=one_based, raw=stored.use_raw
    )
    return run_homer(
        to_bed(table.index[selected]),
        to_bed(table.index[~selected]) if background == "regions" else None,
        genome=os.fspath(genome),
        options=shlex.split(options) if isinstance(options, str) else list(map(str, options)),
        executable=os.fspath(executable),
        output_dir=None if output_dir is None else Path(output_dir),
    )


def _select_regions(
    table: pd.DataFrame,
    topic: str,
    max_lfsr: float | None,
    select: Callable[[pd.DataFrame], ArrayLike] | None,
) -> Mask:
    lfc = table["lfc"]
    if select is not None:
        ranks = {"rank": lfc.rank(method="first", ascending=False), "quantile": lfc.rank(pct=True)}
        selected = np.asarray(select(table.assign(**ranks)))
        if selected.dtype != bool or selected.shape != lfc.shape:
            raise ValueError(f"select must return True or False for each of {len(lfc):,} regions.")
    elif "lfsr" in table and max_lfsr is None:
        return select_upregulated_regions(table, topic)
    elif "lfsr" in table:
        selected = ((lfc > 0) & (table["lfsr"] < max_lfsr)).to_numpy()
    else:
        raise ValueError(
            "This differential expression was not shrunk, so it has no lfsr. Pass select, or run "
            "tl.differential_expression with shrink='ash'."
        )
    if not selected.any():
        raise ValueError(
            f"No region is selected for topic {topic!r}. Raise max_lfsr, or pass a wider select, "
            "such as lambda table: table['rank'] <= 2000."
        )
    return selected


def select_upregulated_regions(table: pd.DataFrame, topic: str) -> Mask:
    """Select the significant regions, and the next best up to `_TARGET_N_REGIONS`."""
    lfsr = table["lfsr"].where(table["lfc"] > 0)
    next_best = (lfsr.rank(method="first") <= _TARGET_N_REGIONS) & (lfsr < _MAX_RELAXED_LFSR)
    selected = ((lfsr < MAX_SIGNIFICANT_LFSR) | next_best).to_numpy()
    if selected.sum() < min(_MIN_N_REGIONS, len(table) / 10):
        raise ValueError(
            f"Only {selected.sum()} of {len(table):,} regions have lfc > 0 and lfsr < 0.5 in "
            f"topic {topic!r}, too few for motif enrichment: its cells have few counts, or hardly "
            "differ from the rest. Fit fewer topics or more cells. To run regardless, pass "
            "max_lfsr, or a select such as lambda table: table['rank'] <= 2000."
        )
    if (n_significant := (lfsr < MAX_SIGNIFICANT_LFSR).sum()) < selected.sum():
        logger.info(
            f"Only {n_significant:,} regions are significant in topic {topic!r}, so the best "
            f"{selected.sum():,} are used. Their mean lfsr is {lfsr[selected].mean():.0%}."
        )
    return selected


def _build_bed_table(
    adata: AnnData, rows: Integers, positions: Sequence[str] | None, *, one_based: bool, raw: bool
) -> pd.DataFrame:
    """Return the regions at the indices `rows` of `var` as the six BED columns."""
    names = get_gene_labels(adata, None, raw=raw)[rows]
    if positions is None:
        contig, start, end = (part for _, part in names.str.extract(_REGION).items())
    elif isinstance(positions, str) or len(positions) != 3:
        raise ValueError("positions must name three columns of var: chromosome, start and end.")
    else:
        contig, start, end = (
            read_var_column(adata, column, raw=raw).iloc[rows].reset_index(drop=True).astype(object)
            for column in positions
        )
    start, end = (pd.to_numeric(part, errors="coerce") for part in (start, end))
    start = start - bool(one_based)
    is_valid = contig.notna() & contig.astype(str).str.fullmatch(r"[\w.+:-]+")
    is_valid &= (start >= 0) & (end > start) & (start % 1 == 0) & (end % 1 == 0)
    if not is_valid.all():
        raise ValueError(
            f"{(~is_valid).sum():,} features have no valid chromosome, start and end "
            f"({format_names(names[~is_valid.to_numpy(bool)], 3)}). Name regions like "
            "'chr1:100-200', or pass positions=('chrom', 'start', 'end') with the names of those "
            "columns in var."
        )
    bed = pd.DataFrame({"contig": contig, "start": start.astype(int), "end": end.astype(int)})
    # HOMER needs unique ids, which the user's names need not be.
    return bed.assign(name=[f"region{row}" for row in rows], score=0, strand="+")
