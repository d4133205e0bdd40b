import json
from pathlib import Path

import anndata as ad
import matplotlib as mpl
import numpy as np
import pytest
from hypothesis import settings

mpl.use("Agg")
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")

SHARED = Path(__file__).parents[2] / "shared"


@pytest.fixture(scope="session")
def shared():
    """The directory of real data and reference values, which a plain clone lacks."""
    if not (SHARED / "data").is_dir():
        pytest.skip("needs the real data sets in ../shared")
    return SHARED


@pytest.fixture(scope="session")
def real(shared):
    """Read a real data set by name."""
    return lambda name: ad.read_h5ad(shared / "data" / f"{name}.h5ad")


@pytest.fixture(scope="session")
def small():
    """What fastTopics 0.7-44 gives on a simulated 60 x 80 matrix."""

    def convert_lists(entry):
        return {key: np.array(x) if isinstance(x, list) else x for key, x in entry.items()}

    text = (Path(__file__).parent / "data" / "small.json").read_text()
    return json.loads(text, object_hook=convert_lists)
