"""Install sctopics without extras, outside the checkout, and run the README's example."""

import argparse
import re
from pathlib import Path
from tempfile import TemporaryDirectory

from environment import ROOT, install_packages, run_command

POST_EXAMPLE_CHECKS = """
from importlib.resources import files

for name in ("py.typed", "pl/_gene_search.js", "pl/_report/page.html", "pl/_report/page.css"):
    assert files("sctopics").joinpath(name).is_file(), f"{name} was not installed"
try:
    st.pl.volcano_interactive(adata, "k1")
except ImportError as error:
    assert 'pip install ".[plotly]"' in str(error), error
else:
    raise AssertionError("plotly was installed without its extra")
"""


def build_requirement(source: str, directory: Path) -> str:
    """Return the requirement for pip. As for a release, the wheel is built from the sdist."""
    if source == "git":
        return f"git+{ROOT.as_uri()}"
    python = install_packages(directory / "builder", "build")
    run_command(python, "-m", "build", "--quiet", "--outdir", directory, ROOT)
    return str(next(directory.glob("*.whl" if source == "wheel" else "*.tar.gz")))


def main() -> None:
    """Check the installation from the source that the command line names."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", choices=["wheel", "sdist", "git"], help="git installs HEAD")
    source = parser.parse_args().source
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    (example,) = re.findall(r"^```python\n(.*?)^```", readme, re.DOTALL | re.MULTILINE)
    with TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        python = install_packages(directory / "environment", build_requirement(source, directory))
        code = "import matplotlib; matplotlib.use('agg')\n" + example + POST_EXAMPLE_CHECKS
        run_command(python, "-I", "-c", code, cwd=directory)
        run_command(python.with_stem("sctopics"), "--version", cwd=directory)
    print(f"The {source} installs, and runs the README's example.")


if __name__ == "__main__":
    main()
