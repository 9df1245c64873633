"""The report's page, in headless Chromium."""

import pytest
from browser import Browser
from support import tool
from tracing import Workshop, line_of

HOSTILE = "<img src=x onerror=console.error(1)>'\"&"
# The text of the open line's own frame, if it is in view.
SHOWN_FRAME = """{
    const frame = document.querySelector("details:target[open] .named");
    const box = frame.getBoundingClientRect();
    box.top >= 0 && box.bottom <= innerHeight ? frame.textContent : "out of view"
}"""


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    with Browser(tool("chromium"), tmp_path_factory.mktemp("profile")) as browser:
        yield browser


@pytest.fixture(scope="module")
def page(prefix, tmp_path_factory):
    shop = Workshop(prefix, tmp_path_factory.mktemp("page"))
    program = shop.build(name=HOSTILE)
    shop.trace(program, "leak", env={"PMI_RANK": 0})
    shop.trace(program, "fill", env={"PMI_RANK": 1, "GPUMEM_SIM_MEMORY": "256M"})
    assert shop.report("--html", "page.html").returncode == 0
    return shop.folder / "page.html"


def test_a_click_on_a_rise_leads_to_the_line_that_made_it(browser, page):
    browser.open(page)
    share = browser.evaluate("""{
        const { axis, allocations } = document.querySelector(".plot").dataset;
        JSON.parse(allocations).at(-1)[0] / axis
    }""")
    browser.point(".plot", min(share + 0.005, 0.999))
    place = browser.evaluate('document.querySelector("output").value').split("after ")[1]
    assert place in [f"sites.c:{line_of(mark)}" for mark in ["leaks", "scratch"]]
    browser.click(".plot", min(share + 0.005, 0.999))
    assert f"{place} in " in browser.evaluate(SHOWN_FRAME)
    browser.click("figure p a")
    assert browser.evaluate(SHOWN_FRAME).endswith(f"sites.c:{line_of('leaks')} in inlined")
    assert browser.problems() == []


def test_the_chart_marks_the_failure_and_the_capacity(browser, page):
    browser.open(page)
    assert browser.evaluate('document.querySelector(".capacity").innerText') == "capacity 256 MiB"
    browser.click(".failure:last-child")
    assert browser.evaluate(SHOWN_FRAME).endswith(f"sites.c:{line_of('fills')} in fill")
    assert browser.problems() == []


def test_names_stay_text_and_a_narrow_window_holds_the_page(browser, page):
    browser.open(page, width=400)
    assert browser.evaluate('document.querySelector("h1").innerText') == f"GPU memory of {HOSTILE}"
    assert browser.evaluate("document.images.length") == 0
    assert browser.evaluate("document.documentElement.scrollWidth") <= 400
    assert browser.problems() == []
