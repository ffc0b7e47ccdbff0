"""The HTML page, in a real browser, and the DOT source, through Graphviz."""

import shutil
from itertools import pairwise
from xml.etree import ElementTree

import pygraphviz
import pytest

import litelower
from litelower_models.diagnostics import printable
from litelower_models.sample import digit_model
from support.pictured import MARKUP, deep_model, mixed_model


def report_of(model):
    return litelower.inspect(model, ["numpy"])


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api", reason="needs the `browser` extra")
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("Chromium is not installed")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium, args=["--disable-quic"])


@pytest.fixture
def visit(browser, tmp_path):
    page, problems, path = browser.new_page(offline=True), [], tmp_path / "plan.html"
    page.on("pageerror", lambda error: problems.append(error))
    page.on("console", lambda message: problems.append(message.text))
    page.on("request", lambda request: request.url == path.as_uri() or problems.append(request.url))

    def open_page(model, title="model", profile=None):
        path.write_text(litelower.to_html(report_of(model), title, profile), encoding="utf-8")
        page.goto(path.as_uri())
        return page

    yield open_page
    page.close()
    assert problems == []


def shown_nodes(page):
    return page.locator("tbody tr:visible td:first-child").all_text_contents()


def is_in_view(page, box):
    inner, outer = page.locator(box).bounding_box(), page.locator("#viewport").bounding_box()
    return all(
        0 <= inner[at] - outer[at] < outer[size] for at, size in (("x", "width"), ("y", "height"))
    )


def test_markup_in_a_name_stays_text(visit):
    page = visit(mixed_model(MARKUP), MARKUP)
    assert page.locator("tr[data-node=n0_1] .name").text_content() == printable(MARKUP)
    assert page.locator("#n0_1 title").text_content() == printable(MARKUP)
    assert page.title().startswith(printable(MARKUP))
    assert page.locator("img").count() == 0


def test_nodes_are_coloured_and_framed_by_partition(visit):
    page = visit(mixed_model())
    strokes = page.eval_on_selector_all(
        ".box:not(.on-tensor) > rect", "boxes => boxes.map(box => getComputedStyle(box).stroke)"
    )
    folded, dense, reshape, host, add = strokes
    assert dense == reshape == add
    assert len({folded, dense, host}) == 3
    assert sorted(page.locator(".partition text").all_text_contents()) == ["#0 host", "#1 numpy"]


def test_filters(visit):
    page = visit(mixed_model())
    page.fill("#filter", "reshape")
    assert shown_nodes(page) == ["2"]
    assert page.locator(".box.filtered").count() == 4
    page.fill("#filter", "")
    page.click("button[data-kind=host]")
    assert shown_nodes(page) == ["3"]


def test_a_diagnostic_leads_to_its_node(visit):
    page = visit(digit_model(broken=True))
    assert "error[reshape-target]" in page.locator("#findings").text_content()
    page.click("#findings li")
    assert page.locator(".box.on-invalid.selected").get_attribute("id") == "n0_1"
    assert page.locator("tr.selected").get_attribute("data-node") == "n0_1"


def test_time_bars(visit):
    assert visit(mixed_model()).locator(".bar").count() == 0
    page = visit(mixed_model(), profile={((0, 1), (0, 2)): 1e-3, ((0, 4),): 4e-3})
    fused, add = (bar.bounding_box()["width"] for bar in page.locator(".bar").all())
    assert add == pytest.approx(4 * fused, rel=0.01)
    page.click("#by-time")
    assert shown_nodes(page)[:3] == ["4", "1", "2"]


def test_a_thousand_nodes_are_apart_and_linked_to_the_table(visit):
    page = visit(deep_model(250))
    boxes = page.eval_on_selector_all(
        ".box > rect", "boxes => boxes.map(box => box.getBoundingClientRect().toJSON())"
    )
    assert len(boxes) == 1002
    boxes.sort(key=lambda box: (box["top"], box["left"]))
    assert all(a["right"] <= b["left"] or a["bottom"] <= b["top"] for a, b in pairwise(boxes))
    assert not is_in_view(page, "#n0_900")
    page.click("tr[data-node=n0_900]")
    assert is_in_view(page, "#n0_900")
    page.click("#n0_901")
    assert page.locator("tr.selected").get_attribute("data-node") == "n0_901"
    assert page.locator(".link.selected").count() == 3
    assert page.locator(".link.long:visible").count() == 1  # drawn only for the selected node


def test_dot_has_the_graph_and_keeps_names_as_text():
    name = '<b>"x"&amp;\\N\\'
    graph = pygraphviz.AGraph(string=litelower.to_dot(report_of(mixed_model(name)), MARKUP))
    assert set(graph.in_neighbors("n0_4")) == {"n0_2", "n0_3"}
    assert sorted(len(cluster) for cluster in graph.subgraphs()) == [1, 3]
    assert name in ElementTree.fromstring(graph.draw(format="svg", prog="dot")).itertext()


def test_a_model_without_nodes_or_tensors():
    assert "0 nodes" in litelower.to_html(report_of(litelower.Builder().build()))
