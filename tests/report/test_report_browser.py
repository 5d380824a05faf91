"""The page as Chromium shows it."""

import os

import headless
import pytest
from report_helpers import X, define, run_program

import magneto
from magneto._report import collecting

pytestmark = pytest.mark.skipif(
    not headless.EXECUTABLE or os.name != "posix", reason="needs chromium on PATH"
)
MARKUP = "</script></style></title></pre>\"'><img src=x onerror=ran=1><script>ran=1</script>{{7*7}}"


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    with headless.Browser(tmp_path_factory.mktemp("profile")) as opened:
        yield opened


@pytest.fixture
def page(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with collecting("out.html", None):
        run_program(tmp_path)
    return tmp_path / "out.html"


def test_the_page_stands_alone_and_annotates_the_source(browser, page):
    browser.open(page)
    requests = browser.seen("Network.requestWillBeSent")
    assert [each["request"]["url"] for each in requests] == [page.as_uri()]
    assert browser.seen("Log.entryAdded") == []  # the policy has refused nothing
    assert browser.each(".findings .break .badge") == ["15 hits", "5 hits"]
    assert browser.each(".findings .break .place") == ["program.py:4", "program.py:27"]
    assert browser.each("#source mark") == ["x.sum() > 0", "y.max() > 0"]
    assert browser.each("mark", "getComputedStyle(e).textDecorationLine") == ["underline"] * 4
    above = "e.previousElementSibling.querySelector('code').textContent.trim()"
    notes = dict(browser.each(".line + .note.recompile", f"[{above}, e.innerText]"))
    assert "dtype changed from torch.float32 to torch.float64" in notes["y = x.to(dtype)"]
    assert browser.each("summary.fold") == ["Lines 8 to 22"]
    assert max(browser.each(".findings > li", "e.getBoundingClientRect().top")) < 800

    added = "Object.assign(document.createElement('script'), {text: 'ran = 1'})"
    assert browser.evaluate(f"document.body.append({added}), typeof ran") == "undefined"


def test_links_resolve_and_the_keyboard_works(browser, page):
    browser.open(page)
    targets = browser.each("a", "document.querySelectorAll(`[id='${e.hash.slice(1)}']`).length")
    assert len(targets) > 20 and set(targets) == {1}
    assert browser.each("a.row", "e.hash.slice(1)") == browser.each(".trace", "e.id")

    browser.press_enter_on(".rows a")
    assert browser.each(":target", "e.id") == browser.each(".trace", "e.id")[:1]
    assert browser.each("pre", "e.checkVisibility()").count(True) == 0
    browser.press_enter_on(":target summary")
    [graph] = browser.each("details[open] pre", "e.innerText")
    assert '\n    abs_1: "float32[4]" = x.abs()\n' in graph
    assert "x is float32[4], strides (1,)" in browser.each(":target pre")[1].split("\n")


@pytest.mark.parametrize(("width", "scheme"), [(340, "dark"), (1280, "light")])
def test_the_page_fits_the_screen(browser, page, width, scheme):
    browser.open(page, width=width, scheme=scheme)
    browser.each("details", "e.open = true")
    assert browser.each("html", "e.scrollWidth - e.clientWidth") == [0]
    [red] = browser.each("body", r"+getComputedStyle(e).backgroundColor.match(/\d+/)[0]")
    assert (red < 64) == (scheme == "dark")
    widths = browser.each("rect", "e.getBBox().width")
    assert widths and min(widths) > 0


def test_hostile_text_stays_text(browser, tmp_path, monkeypatch):
    source = f"""def fn(x, names):  # {MARKUP}\u202e
    x = x * len(names[{MARKUP!r}].upper())
    return x.cos() if (x + len({MARKUP!r})).sum() > 0 else x
"""
    path = tmp_path / "<img src=x onerror=ran=1>\"'\u202e\n.py"
    path.write_text(source, encoding="utf-8")
    fn = define(source, path)
    fn.__qualname__ = MARKUP + "\0\udc80\u202e"
    monkeypatch.setattr("sys.argv", [path.name])
    monkeypatch.setattr("__main__.__spec__", None)
    with collecting(str(tmp_path / "out.html"), None):
        compiled = magneto.compile(fn, backend="eager")
        compiled(X, {MARKUP: "a"}), compiled(X, {MARKUP: "<img src=x>"})
    assert magneto.stats(compiled).recordings == 2

    browser.open(tmp_path / "out.html", obeys_policy=False)
    assert browser.evaluate("typeof ran") == "undefined"
    assert browser.each("script, img, [src], [onerror], body style") == []
    shown_name = "<img src=x onerror=ran=1>\"'\\u202e\n.py"
    assert browser.each("h1") == [shown_name]
    assert browser.each(".file h3", "e.title") == [f"{tmp_path}/{shown_name}"]
    assert browser.each(".trace h3")[0].endswith(MARKUP + r"\x00\udc80\u202e")
    assert browser.each(".line code") == source.replace("\u202e", r"\u202e").splitlines()
    assert "'<img src=x>'" in browser.each(".findings .changes")[0]
    assert not {"\0", "\u202e", "\ufffd"} & set(browser.each("html")[0])
