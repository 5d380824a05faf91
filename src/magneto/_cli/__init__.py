"""The `magneto` command. A subcommand imports torch only if it needs to."""
