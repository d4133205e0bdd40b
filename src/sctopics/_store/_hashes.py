"""The hash that identifies fits, runs, sets of cells or genes, and counts."""

from typing import NamedTuple

import numpy as np

from .._core.matrix.counts import Counts
from .._core.types import Floats, Integers, Mask

#: Sums of the same counts differ by at most float32 rounding error.
_RELATIVE_TOLERANCE = 1e-6


def hash_row_set(*tables: np.ndarray) -> str:
    """Hash the rows of the column-stacked `tables` as float32, independently of row order.

    Stored results depend on this value, so changing it requires a new format number.
    """
    row_hashes = np.zeros(len(tables[0]), np.uint64)
    for table in tables:
        # Adding 0 turns -0.0 into 0.0.
        values = np.nan_to_num(np.asarray(table, np.float32)) + np.float32(0)
        bits = np.atleast_2d(values.T).T.view(np.uint32)
        weights = np.arange(1, 2 * bits.shape[1], 2, dtype=np.uint64) ** np.uint64(13)
        row_hashes += np.einsum("rc,c->r", bits, weights)
        # Without a non-linear step, the sum would not change if values moved between rows.
        row_hashes = (row_hashes ^ (row_hashes >> np.uint64(29))) * np.uint64(0x9E3779B97F4A7C15)
    return f"{len(row_hashes)}-{row_hashes.sum():x}"


def hash_ordered(text: str, *tables: np.ndarray) -> str:
    """Hash `text` and `tables`, including their row order, to 12 hexadecimal digits."""
    text += "".join(hash_row_set(np.arange(len(table)), table) for table in tables)
    characters = np.frombuffer(text.encode(), np.uint8)
    return hash_row_set(np.arange(len(characters)), characters).partition("-")[2].zfill(16)[:12]


class CountsDigest(NamedTuple):
    """The margins of the fitted counts, which are subset along with the cells and genes.

    A cell's margins are exact while all genes are present, and a gene's while all cells are.
    After subsetting both axes they are upper bounds.
    """

    #: Cells x 2: the sums of x and of x log(x) over the model's genes.
    cell_margins: Floats
    #: 0 for genes outside the model.
    gene_totals: Floats
    #: The hashes of the non-zero rows of both arrays, at the time of the fit.
    cell_hash: str
    gene_hash: str

    @classmethod
    def from_counts(cls, counts: Counts, gene_mask: Mask) -> CountsDigest:
        """Compute the digest of `counts`, whose columns are the genes in `gene_mask`."""
        cell_margins = np.column_stack([counts.cell_totals, counts.margins.xlogx_sums])
        gene_totals = np.zeros(len(gene_mask))
        gene_totals[gene_mask] = counts.gene_totals
        return cls(cell_margins, gene_totals, *_hash_margins(cell_margins, gene_totals))

    def hash_inputs(self, batch_codes: Integers | None) -> str:
        """Hash the counts and their partition into batches, independently of order and names."""
        margins = self.cell_margins
        codes = np.zeros(len(margins), np.intp) if batch_codes is None else batch_codes
        # A batch is identified by its sum of x log(x), rounded so that the order is irrelevant.
        batch_sums = np.bincount(codes, margins[:, 1].round())[codes]
        return " ".join(_hash_margins(np.column_stack([margins, batch_sums]), self.gene_totals))

    def contains_cells(self, counts: Counts) -> bool:
        """Return whether every cell of `counts` is among the fitted cells."""
        fitted_sums = np.float32(self.cell_margins[:, 1])
        return bool(np.isin(np.float32(counts.margins.xlogx_sums), fitted_sums).all())

    def matches_counts(self, counts: Counts, gene_mask: Mask) -> bool:
        """Return whether `counts` can be the fitted counts of the remaining cells and genes."""
        margins, totals, *_ = CountsDigest.from_counts(counts, gene_mask)
        cell_hash, gene_hash = _hash_margins(self.cell_margins, self.gene_totals)
        has_all_genes, slack = gene_hash == self.gene_hash, 1 + _RELATIVE_TOLERANCE
        if has_all_genes:
            cells_match = np.allclose(margins, self.cell_margins, _RELATIVE_TOLERANCE, atol=1e-4)
        else:
            cells_match = bool((margins[:, 0] <= self.cell_margins[:, 0] * slack).all())
        if cell_hash == self.cell_hash:
            return cells_match and np.allclose(totals, self.gene_totals, _RELATIVE_TOLERANCE, 0)
        # Repeated cells, as in a bootstrap, may exceed the gene totals. Their margins suffice.
        return cells_match and (has_all_genes or bool((totals <= self.gene_totals * slack).all()))


def _hash_margins(cell_margins: Floats, gene_totals: Floats) -> tuple[str, str]:
    nonempty_margins = cell_margins[cell_margins[:, 0] > 0]
    return hash_row_set(nonempty_margins), hash_row_set(gene_totals[gene_totals > 0])
