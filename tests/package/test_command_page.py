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


def fits(selector):
    return f"""{{
        const it = document.querySelector("{selector}"), box = it.getBoundingClientRect();
        box.width > 0 && box.right <= innerWidth && it.scrollWidth <= Math.ceil(box.width)
    }}"""


def on_first_screen(selector):
    return f'document.querySelector("{selector}").getBoundingClientRect().bottom <= innerHeight'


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


def test_a_click_on_a_rise_leads_to_the_line_whose_memory_stays(browser, prefix, tmp_path):
    shop = Workshop(prefix, tmp_path)
    shop.trace(shop.build_accounts(), "spiky")
    shop.report("--html", "page.html")
    browser.open(tmp_path / "page.html")
    rises = browser.evaluate("""{
        const { axis, changes } = document.querySelector(".plot").dataset;
        const levels = JSON.parse(changes);
        levels.filter(([, inUse], at) => inUse > levels[at - 1]?.[1]).map(([time]) => time / axis)
    }""")
    assert len(rises) >= 20
    place = f"accounts.c:{line_of('leaks beside spikes', 'accounts.c')}"
    for share in rises:
        browser.evaluate('document.querySelectorAll(".line").forEach((it) => (it.open = false))')
        browser.click(".plot", min(share, 0.999))
        assert f"{place} in " in browser.evaluate(SHOWN_FRAME)
    browser.point(".plot", rises[len(rises) // 2])
    assert browser.evaluate('document.querySelector("output").value').endswith(place)
    assert browser.evaluate(fits("output"))
    assert browser.problems() == []


def test_a_charts_holders_lead_to_their_lines(browser, page):
    browser.open(page)
    browser.click("figure p a")
    assert browser.evaluate(SHOWN_FRAME).endswith(f"sites.c:{line_of('leaks')} in inlined")


def copy_as_rank(trace, rank, folder):
    """The rank is at offset 16 of the first record, which follows 12 bytes."""
    (folder / f"job.rank{rank}.trace").write_bytes(
        trace[:28] + rank.to_bytes(4, "little") + trace[32:]
    )


@pytest.mark.parametrize(("ranks", "failed"), [(64, 1), (1024, 12)])
def test_a_large_job_has_its_verdict_and_its_failure_on_the_first_screen(
    browser, prefix, tmp_path, ranks, failed
):
    shop, traces = Workshop(prefix, tmp_path), {}
    program = shop.build()
    for scenario in ["healthy", "fill"]:
        shop.trace(program, scenario, env={"GPUMEM_SIM_MEMORY": "256M"})
        traces[scenario] = (tmp_path / "job.trace").read_bytes()
        (tmp_path / "job.trace").unlink()
    # A killed process has no exit record, which is the last 12 bytes.
    for rank in range(ranks):
        trace = traces["fill"] if rank >= ranks - failed else traces["healthy"][:-12]
        copy_as_rank(trace, rank, tmp_path)
    assert shop.report("--html", "page.html").returncode == 0
    browser.open(tmp_path / "page.html", height=768)
    for selector in ["#verdict", "#failures", "dl > div"]:
        assert browser.evaluate(on_first_screen(selector)), selector

    def texts(selector):
        return browser.evaluate(
            f'[...document.querySelectorAll("{selector}")].map((it) => it.innerText)'
        )

    failing = "rank 63" if failed == 1 else "ranks 1012-1023"
    [alert], [note] = texts(".alert"), texts(".note")
    assert failing in alert and failing in texts("dl > div")[0]
    assert f"traces of ranks 0-{ranks - failed - 1} has no exit record" in note
    assert len(texts("figure")) == 2 and len(texts("tr")) < 50
    assert f"summed over {ranks:,} processes" in texts("h2")[0]
    assert browser.problems() == []


def test_a_click_on_a_heading_sorts_its_table(browser, page):
    browser.open(page)
    column = '[...document.querySelector("tbody").rows].map((row) => row.cells[4].innerText)'
    browser.click("th:nth-child(5)")
    descending = browser.evaluate(column)
    assert descending[:3] == ["240 MiB", "120 MiB", "30 MiB"]
    browser.click("th:nth-child(5)")
    assert browser.evaluate(column) == descending[::-1]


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
    assert browser.evaluate(fits(".growing"))
    assert browser.evaluate("""{
        const labels = [...document.querySelector(".plot").querySelectorAll(".x")];
        const boxes = labels.map((it) => it.getBoundingClientRect()).filter((box) => box.width > 0);
        boxes.length > 1 && boxes.slice(1).every((box, before) => box.left >= boxes[before].right)
    }""")
    assert browser.problems() == []
