"""Python imports this as it starts, in every process under `magneto run`.

That may be any Python 3 that the program runs, with another Magneto or with none.
"""

import importlib.util
import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))


def _run_the_one_that_this_hides() -> None:
    sys.path[:] = [path for path in sys.path if os.path.abspath(path) != _HERE]
    this = sys.modules.pop(__name__)
    try:
        if importlib.util.find_spec(__name__):
            importlib.import_module(__name__)
    finally:
        sys.modules.setdefault(__name__, this)


def _has_this_magneto() -> bool:
    spec = importlib.util.find_spec("magneto")
    if not (spec and spec.origin):
        return False
    return os.path.samefile(os.path.dirname(spec.origin), os.path.dirname(os.path.dirname(_HERE)))


if __name__ == "sitecustomize":
    try:
        _run_the_one_that_this_hides()
    finally:
        if sys.version_info >= (3, 11) and _has_this_magneto():
            from magneto._cli.serving import serve

            serve()
