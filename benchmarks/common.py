"""Clocks, data and tables for the benchmarks."""

import ctypes
import os
from collections.abc import Callable
from pathlib import Path
from time import perf_counter
from timeit import repeat

import anndata as ad
import numpy as np
import pandas as pd
from scipy import sparse

DATA = Path(os.environ.get("SCTOPICS_DATA", Path(__file__).parents[2] / "shared" / "data"))


def measure_yardstick() -> float:
    """Time the fixed sparse product in which fastTopics' times are recorded."""
    rng = np.random.default_rng(0)
    matrix = sparse.random_array((4000, 16000), density=0.04, rng=rng, format="csr")
    dense = rng.random((16000, 8))
    return float(np.median(repeat(lambda: matrix @ dense, number=1, repeat=60)))


def measure_seconds(call: Callable[[], object]) -> float:
    """Time one call."""
    start_time = perf_counter()
    call()
    return perf_counter() - start_time


def measure_best_time(call: Callable[[], object], repeats: int = 3) -> float:
    """Time the fastest of several calls, which excludes compilation."""
    return min(measure_seconds(call) for _ in range(repeats))


def read_resident_bytes(field: str = "VmHWM") -> int:
    """Return this process's peak resident memory, or with "VmRSS" the present. Linux only."""
    return 1024 * int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0])


def measure_extra_memory(call: Callable[[], object]) -> int:
    """Return how many bytes the resident memory peaks above its level before the call."""
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = read_resident_bytes("VmRSS")
    call()
    return read_resident_bytes() - before


def read_data(name: str) -> ad.AnnData:
    """Read one of the real data sets."""
    path = DATA / f"{name}.h5ad"
    if not path.exists():
        raise SystemExit(f"{path} is missing. Set SCTOPICS_DATA to the directory of data sets.")
    return ad.read_h5ad(path)


def print_table(rows: list[dict[str, object]]) -> None:
    """Print the rows as a table."""
    table = pd.DataFrame(rows).to_string(index=False, float_format="{:.4g}".format, na_rep="")
    print(table, end="\n\n", flush=True)
