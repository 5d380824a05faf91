"""The README and the pages under docs/: their examples run, and their links lead somewhere."""

import re
import runpy
from pathlib import Path

import pytest

import magneto

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FENCED = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)


def examples():
    for page in PAGES:
        blocks = [code for kind, code in FENCED.findall(page.read_text()) if kind == "python"]
        for number, code in enumerate(blocks, 1):
            if not re.search("^(import|from) ", code, re.MULTILINE):
                compile(code, page.name, "exec")  # a fragment, which can only be parsed
                continue
            marks = [pytest.mark.gpu] if '"cuda"' in code and "is_available" not in code else []
            yield pytest.param(code, id=f"{page.stem}-{number}", marks=marks)


@pytest.mark.parametrize("code", list(examples()))
def test_an_example_prints_what_its_comments_say(code, tmp_path, monkeypatch, capsys):
    """A comment on a `print` is its output, up to any `, or`. `...` stands for any text."""
    monkeypatch.chdir(tmp_path)
    (script := tmp_path / "example.py").write_text(code)
    runpy.run_path(str(script), run_name="__main__")
    printed = iter(capsys.readouterr().out.splitlines())
    promised = [each.split(", or ")[0] for each in re.findall(r"print\(.*\)  # (.*)", code)]
    for line in promised:
        pattern = ".*".join(map(re.escape, line.split("...")))
        assert any(re.fullmatch(pattern, each) for each in printed), line


def anchors(page):
    headings = re.findall(r"^#+ (.*)", FENCED.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    broken = []
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", FENCED.sub("", page.read_text())):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert broken == []


def test_the_table_of_stop_reasons_is_current():
    page = (ROOT / "docs" / "breaks.md").read_text()
    updated = runpy.run_path(str(ROOT / "docs" / "stop_reasons.py"))["updated"](page)
    assert "| `tensor-value` |" in page and page == updated, "run `make docs`"


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"](docs/{page.name})" not in readme] == []


def test_the_api_page_has_every_public_name():
    page = (ROOT / "docs" / "api.md").read_text()
    assert [name for name in magneto.__all__ if not re.search(rf"[`.]{name}\b", page)] == []


def test_every_control_of_torchs_is_in_the_table():
    import torch._dynamo

    page = (ROOT / "docs" / "from-torch-compile.md").read_text()
    names = {*torch.compiler.__all__, *torch._dynamo.__all__}
    if not torch.__version__.startswith("2.13."):
        pytest.skip("the table is that of torch 2.13")
    assert sorted(name for name in names if not re.search(rf"[`.]{name}\b", page)) == []
