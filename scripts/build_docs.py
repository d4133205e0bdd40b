"""Run the tutorials and build the manual into docs/_build/html. Other arguments go to Sphinx."""

import sys

from environment import ROOT, prepare_environment, run_command

options = ["--fail-on-warning", "--quiet", *sys.argv[1:]]
python = prepare_environment("docs")
run_command(python, "-m", "sphinx", *options, "docs", "docs/_build/html", cwd=ROOT)
print(f"The manual is at {ROOT / 'docs/_build/html/index.html'}")
