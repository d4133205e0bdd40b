"""Check the code's format, style, types and layers."""

from environment import ROOT, prepare_environment, run_command

python = prepare_environment("lint")
for tool, *arguments in (
    ["ruff", "format", "--check"],
    ["ruff", "check"],
    ["mypy"],
    ["lint-imports"],
):
    run_command(python.with_stem(tool), *arguments, cwd=ROOT)
