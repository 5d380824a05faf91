"""How a command fails."""


class CommandError(Exception):
    """One line for stderr, which names the cause and the remedy."""

    status = 1


class UsageError(CommandError):
    status = 2
