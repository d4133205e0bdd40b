"""Install sctopics beside this checkout, and run its command. `--help` lists the options."""

import sys

from environment import prepare_environment, run_command

# Labelling topics needs decoupler, which is large, so it is installed only for --gene-sets.
extra = "annotate" if any(argument.startswith("--gene-se") for argument in sys.argv[1:]) else None
run_command(prepare_environment(extra=extra), "-m", "sctopics", *sys.argv[1:])
