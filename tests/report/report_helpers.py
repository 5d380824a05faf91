import html
import re

import torch

import magneto

X = torch.arange(4.0)
PROGRAM = """\
def fn(x, dtype):
    for _ in range(3):
        x = x.abs() + 1
        if x.sum() > 0:
            x = x.sqrt()
{padding}
    y = x.to(dtype)
    return y if y.max() > 0 else -y
""".format(padding="    # padding\n" * 19 + "    # padding")


def define(source, filename):
    namespace = {}
    exec(compile(source, str(filename), "exec"), namespace)
    return namespace["fn"]


def run_program(folder, name="program.py"):
    """Five calls that break on lines 4 and 27. What line 26 reads changes twice."""
    (folder / name).write_text(PROGRAM)
    compiled = magneto.compile(fn := define(PROGRAM, folder / name), backend="eager")
    for dtype in (torch.float32, torch.float32, torch.float64, torch.int64, torch.float32):
        assert torch.equal(compiled(X, dtype), fn(X, dtype))
    stats = magneto.stats(compiled)
    assert (stats.recordings, stats.replays) == (3, 2) and stats.graph_runs, stats


def words(path):
    """The text of a page."""
    body = path.read_text(encoding="utf-8").partition("<body>")[2]
    return " ".join(html.unescape(re.sub("<[^>]*>", "", body)).split())
