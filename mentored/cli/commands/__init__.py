"""One module per command, found by name.

Each has a docstring whose first line is its help, `add_arguments(parser)`, and
`run(args) -> exit status`. Heavy imports go inside `run`, which keeps `--help` instant.
"""
