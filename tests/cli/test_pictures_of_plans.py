"""The HTML page, in a real browser, and the DOT source, through Graphviz."""

import shutil
from itertools import pairwise
from xml.etree import ElementTree

import pygraphviz
import pytest

import litelower
from litelower.render.diagram import NodeVerdict, TargetView
from litelower_models.diagnostics import printable
from litelower_models.sample import digit_model
from support.pictured import MARKUP, deep_model, looping_model, mixed_model, pool_and_add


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
    page.set_default_timeout(15_000)
    page.on("pageerror", lambda error: problems.append(error))
    page.on("console", lambda message: problems.append(message.text))
    page.on(
        "request",
        lambda request: request.url.startswith(tmp_path.as_uri()) or problems.append(request.url),
    )

    def open_page(model, title="model", profile=None, *, backends=("numpy",), target=None):
        report = litelower.inspect(model, backends)
        path.write_text(litelower.to_html(report, title, profile, target=target), encoding="utf-8")
        page.goto(path.as_uri())
        return page

    yield open_page
    page.close()
    assert problems == []


def shown_nodes(page):
    return page.locator("tbody tr:visible td:first-child").all_text_contents()


def is_in_view(page, part, within="#viewport"):
    inner, outer = page.locator(part).bounding_box(), page.locator(within).bounding_box()
    return all(
        -1 <= inner[at] - outer[at] <= outer[size] - inner[size] + 1
        for at, size in (("x", "width"), ("y", "height"))
    )


def selected(page):
    return page.locator("tr.selected").get_attribute("data-node")


def opacity(page, box):
    return float(page.eval_on_selector(box, "box => getComputedStyle(box).opacity"))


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


def test_a_selection_shows_its_neighbours_through_a_filter(visit):
    page = visit(mixed_model())
    page.fill("#filter", "reshape")
    page.click("tr[data-node=n0_2] td")
    assert [opacity(page, f"#n0_{i}") for i in range(5)] == [0.2, 1, 1, 0.2, 1]
    page.click("tr.selected .operands a:text('1 FULLY_CONNECTED')")
    assert selected(page) == "n0_1"
    assert shown_nodes(page) == ["1", "2"]
    page.click("tr.selected .operands a:text('2 RESHAPE')")
    assert shown_nodes(page) == ["2"]


def test_groups_that_share_nodes_each_keep_their_time(visit):
    a, b, c = (0, 1), (0, 2), (0, 4)
    profile = {(a, b): 9e-3, (a,): 1e-3, (b,): 2e-3, (a, c): 3e-3, (b, c): 4e-3, (): 5e-3}
    page = visit(mixed_model(), profile=profile)
    times = page.locator(".timed").all_text_contents()
    assert sorted(times) == [f"{ms}.00 ms" for ms in (1, 2, 3, 4, 9)]
    assert "24.00 ms in 6 timed parts, of which 5.00 ms" in page.text_content("#total")
    page.click("#by-time")
    assert "9.00 ms" in page.locator("tbody tr").first.text_content()


def test_fit_shows_every_box_and_a_click_then_zooms_in(visit):
    page = visit(deep_model(100))
    page.click("#zoom-fit")
    assert is_in_view(page, "#graph")
    page.dispatch_event("#n0_300", "click")
    assert is_in_view(page, "#n0_300")
    assert page.locator("#n0_300").bounding_box()["height"] > 25


def test_frames_rows_chips_and_header_agree(visit):
    page = visit(pool_and_add(), backends=["xnnpack"])
    assert page.locator(".partition text").all_text_contents() == ["#0 xnnpack", "#0 host"]
    assert is_in_view(page, "#n0_2", ".partition.on-host")
    assert page.text_content("tr[data-node=n0_2] .chip") == "host"
    assert page.locator("button.chip").all_text_contents() == ["xnnpack 2", "host 1"]
    assert page.text_content("#summary") == "3 nodes: 2 on xnnpack, 1 on host"
    assert "with 1 node on the host" in page.text_content("header")


def test_subgraphs_are_framed_named_and_linked(visit):
    page = visit(looping_model())
    assert page.text_content("#s2 .title") == 'subgraph 2 "step"'
    assert is_in_view(page, "#n2_0", "#s2 > rect")
    assert page.locator(".link.call[data-source=n0_0]").count() == 2
    page.click("tr[data-node=n0_0] a[data-go=s2]")
    assert selected(page) == "n2_0"
    assert is_in_view(page, "#s2 .title")
    page.click("#s2 a")
    assert selected(page) == "n0_0"


@pytest.mark.parametrize(
    ("text", "nodes"),
    [("ADD", "1"), ("add", "1"), ("padd", "0"), ("adding", ""), ("bias", "0"), ("pool", "0"),
     ("[1,4,4,2]", "012"), ("(", ""), ("cum xnnpack", "2")],
)  # fmt: skip
def test_the_filter_matches_operators_and_the_starts_of_words(visit, text, nodes):
    page = visit(pool_and_add(), backends=["xnnpack"])
    page.fill("#filter", text)
    assert shown_nodes(page) == list(nodes)


@pytest.mark.parametrize("last", ["RANDOM_UNIFORM", "SOFTMAX", "FlexErf"])
def test_it_opens_at_the_fallback_or_the_error(visit, last):
    page = visit(deep_model(30, last))
    assert is_in_view(page, "#n0_120")
    assert is_in_view(page, "tr[data-node=n0_120]", "#rows")


def test_dragging_from_a_box_moves_the_picture_and_selects_nothing(visit):
    page = visit(deep_model(30))
    page.hover("#n0_6")
    start = page.locator("#n0_6").bounding_box()
    page.mouse.down()
    page.mouse.move(start["x"] + start["width"] / 2, start["y"] - 80, steps=20)
    page.mouse.up()
    assert page.locator("#n0_6").bounding_box()["y"] < start["y"] - 50
    assert page.locator(".selected").count() == 0
    page.click("#n0_6")
    assert selected(page) == "n0_6"


def test_back_restores_the_filter_and_its_effect(visit, tmp_path):
    page = visit(mixed_model())
    page.fill("#filter", "reshape")
    (tmp_path / "other.html").write_text("<p>other</p>")
    page.goto((tmp_path / "other.html").as_uri())
    page.go_back()
    assert page.input_value("#filter") == "reshape"
    assert shown_nodes(page) == ["2"]


def test_arrow_keys_move_between_the_rows_that_are_shown(visit):
    page = visit(deep_model(3))
    page.fill("#filter", "mul")
    for key, node in [("ArrowDown", 1), ("ArrowDown", 5), ("End", 9), ("ArrowUp", 5), ("Home", 1)]:
        page.keyboard.press(key)
        assert selected(page) == f"n0_{node}"


def test_reasons_are_on_the_screen_of_a_phone(visit):
    page = visit(pool_and_add(), backends=["xnnpack"])
    page.set_viewport_size({"width": 400, "height": 800})
    page.reload()
    assert is_in_view(page, "tr[data-node=n0_2] .reason", "#rows")
    assert is_in_view(page, "#rows", "body")


def test_the_page_of_a_target(visit):
    verdicts = {
        (0, 2): NodeVerdict("refused", MARKUP, "convert it"),
        (0, 3): NodeVerdict("stranded", "it follows node 2"),
        (0, 4): NodeVerdict("stranded", "it follows node 2"),
    }
    target = TargetView("tflite-2.9", "Two run.", False, verdicts, "tflite-2.9", [("ops", "a\nb")])
    page = visit(mixed_model(), target=target)
    assert page.text_content("#summary") == "5 nodes: 2 on tflite-2.9, 1 refused, 2 stranded"
    assert selected(page) == "n0_2"
    assert page.locator("#findings li").count() == 2
    assert printable(MARKUP) in page.text_content("tr.selected")
    assert "unknown-operator" not in page.text_content("tbody")
    assert page.text_content("dd.code") == "a\nb"
    assert page.locator(".partition, img").count() == 0
    stroke = "box => getComputedStyle(box).stroke"
    assert page.eval_on_selector("#n0_1 > rect", stroke) == "rgb(5, 150, 105)"


def test_an_address_opens_at_its_node(visit):
    page = visit(deep_model(30))
    address = page.url
    page.evaluate("location.hash = '#n0_100'")
    page.wait_for_selector("tr.selected[data-node=n0_100]")
    page.goto(address + "?again#n0_80")
    assert selected(page) == "n0_80"


def test_dot_frames_subgraphs():
    graph = pygraphviz.AGraph(string=litelower.to_dot(report_of(looping_model())))
    assert len(graph.subgraphs()) == 3
    assert {"input1_0", "input2_0"} <= set(graph.out_neighbors("n0_0"))


def test_dot_has_the_graph_and_keeps_names_as_text():
    name = '<b>"x"&amp;\\N\\'
    graph = pygraphviz.AGraph(string=litelower.to_dot(report_of(mixed_model(name)), MARKUP))
    assert set(graph.in_neighbors("n0_4")) == {"n0_2", "n0_3"}
    assert sorted(len(cluster) for cluster in graph.subgraphs()) == [1, 3]
    assert name in ElementTree.fromstring(graph.draw(format="svg", prog="dot")).itertext()


def test_a_model_without_nodes_or_tensors():
    assert "0 nodes" in litelower.to_html(report_of(litelower.Builder().build()))
