"""How a command fails."""

import sys


class CommandError(Exception):
    """One line for stderr, which names the cause and the remedy."""

    status = 1

    def show(self) -> int:
        """Gives the exit status."""
        print("magneto:", *str(self).splitlines(), file=sys.stderr, flush=True)
        return self.status


class UsageError(CommandError):
    status = 2
