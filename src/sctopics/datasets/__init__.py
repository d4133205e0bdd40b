"""Real and simulated counts."""

from ._pbmc68k_counts import pbmc68k_counts
from ._pbmc_facs import pbmc_facs
from ._simulate_counts import simulate_counts
from ._simulate_genes import simulate_multinomial_genes, simulate_poisson_genes
from ._simulate_lda import simulate_lda
from ._simulate_programs import simulate_programs
from ._simulate_toy import simulate_toy

__all__ = [
    "pbmc68k_counts",
    "pbmc_facs",
    "simulate_counts",
    "simulate_lda",
    "simulate_multinomial_genes",
    "simulate_poisson_genes",
    "simulate_programs",
    "simulate_toy",
]
