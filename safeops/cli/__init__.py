"""The `safeops` command. Each command is a module with `add_arguments(parser)` and `main(options) -> int`."""
