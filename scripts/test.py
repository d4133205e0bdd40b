"""Install what the tests need, and run them. Arguments go to pytest."""

import sys

from environment import ROOT, prepare_environment, run_command

run_command(prepare_environment("test"), "-m", "pytest", *sys.argv[1:], cwd=ROOT)
