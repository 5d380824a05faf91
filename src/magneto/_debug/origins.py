"""Which modules are the user's own, and what their code takes from them."""

from __future__ import annotations

import os
from types import CodeType, ModuleType


def is_users(module: ModuleType) -> bool:
    """Whether it is neither installed nor Python's own."""
    name, file = str(vars(module).get("__name__")), vars(module).get("__file__")
    if name == "__main__":
        return True
    if type(file) is not str or name.partition(".")[0] in ("torch", "magneto"):
        return False
    is_installed = {"site-packages", "dist-packages"}.intersection(file.split(os.sep))
    return not is_installed and not file.startswith(os.path.dirname(os.__file__) + os.sep)


def global_names(code: CodeType) -> set[str]:
    """And the names of attributes, which bytecode keeps in the same table."""
    inner = (global_names(each) for each in code.co_consts if type(each) is CodeType)
    return set(code.co_names).union(*inner)
