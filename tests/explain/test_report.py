import pytest

import graphopt
from tests.explain.browser import CHROMIUM, browser
from tests.explain.models import HOSTILE, chain, hostile
from tests.helpers import parse

pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="no Chromium")
OPEN_ALL = "document.querySelectorAll('details').forEach(each => each.open = true)"
ALL = "const all = (selector) => [...document.querySelectorAll(selector)];"
NORM = """(float[B,64] x, float[B,64] skip, float[64] gain) => (float[B,64] y, float[B,64] s) {
    s = Add(x, skip) q = Mul(s, s) m = ReduceMean<axes = [-1]>(q) r = Sqrt(m) d = Div(s, r)
    g = Mul(d, gain) ["kept"] y = Tanh(g) }"""


@pytest.fixture(scope="module")
def chromium(tmp_path_factory):
    with browser(tmp_path_factory.mktemp("profile")) as running:
        yield running


@pytest.fixture
def report(chromium, tmp_path):
    """Opens a model's report. Afterwards, it must have loaded nothing and raised no error."""
    path = tmp_path / "report.html"

    def show(model, scheme="light", width=1280, **options):
        graphopt.optimize(model, report=path, **{"target": "cpu", "verify": False, **options})
        chromium.open(path, scheme, width)
        return lambda code: chromium.evaluate(ALL + code)

    yield show
    requests = chromium.seen("Network.requestWillBeSent")
    assert [each["request"]["url"] for each in requests if each["type"] != "Image"] == [
        path.as_uri()
    ]
    assert all(each["request"]["url"].startswith("data:") for each in requests[1:])
    assert not chromium.seen("Runtime.exceptionThrown", "Log.entryAdded")


def test_a_fusion_is_drawn_beside_its_kernel(report):
    page = report(parse(NORM, opset=17), keep="kept", verify=True)
    summary = page("all('#summary')[0].innerText")
    assert "7 → 7 → 2" in summary and "passed" in summary
    labels = page("all('svg .node text:not(.caption)').map(each => each.textContent)")
    assert labels == ["Add", "Mul", "ReduceMean", "Sqrt", "Div", "Mul"]
    *boxes, code = page(
        "all('svg rect, .fusion .code').map(e => e.getBoundingClientRect().toJSON())"
    )
    assert len(boxes) == 11 and all(box["right"] < code["left"] for box in boxes)
    for index, a in enumerate(boxes):
        for b in boxes[:index]:
            assert abs(a["y"] - b["y"]) > 40 or a["right"] < b["left"] or b["right"] < a["left"]
    assert '#include "cpu.h"' in page("all('.fusion .code')[0].innerText")
    page("all('.fusion button').find(each => each.innerText == 'CPU domains').click()")
    assert "after rfactor" in page("all('.fusion .code')[0].innerText")
    page(OPEN_ALL)
    assert "Tanh kept" in page("all('#refusals')[0].innerText")
    assert "Tanh" not in "".join(page("all('#passes .removed').map(each => each.innerText)"))


def test_names_stay_text(report):
    page = report(hostile(), keep="kept*")
    page(OPEN_ALL)
    page("all('button').forEach(each => each.click())")
    assert page("all('h1')[0].textContent") == HOSTILE
    assert page("[all('img').length, all('script').length, 'hit' in window]") == [0, 2, False]


CONTRAST = """
const light = (colour) => colour.match(/[\\d.]+/g).slice(0, 3).map(part => part / 255)
    .map(part => part < 0.04045 ? part / 12.92 : ((part + 0.055) / 1.055) ** 2.4)
    .reduce((sum, part, index) => sum + part * [0.2126, 0.7152, 0.0722][index], 0.05);
const fill = (each) => getComputedStyle(each).backgroundColor;
const ground = (each) => fill(each).startsWith('rgba') ? ground(each.parentElement) : fill(each);
const ratios = all('nav *, main :not(svg *)').filter(each => each.textContent)
    .map(each => light(getComputedStyle(each).color) / light(ground(each)));
[light(ground(document.body)), Math.min(...ratios.map(ratio => Math.max(ratio, 1 / ratio)))]"""


@pytest.mark.parametrize(("scheme", "width"), [("light", 1280), ("dark", 1280), ("dark", 420)])
def test_it_is_readable(report, scheme, width):
    page = report(hostile(), scheme, width, keep="kept*")
    page(OPEN_ALL)
    brightness, least_contrast = page(CONTRAST)
    assert (brightness > 0.5) == (scheme == "light") and least_contrast >= 4.5
    assert page("document.documentElement.scrollWidth") <= width


def test_5000_nodes_are_searchable_without_being_all_on_the_page(report):
    page = report(chain(*["Identity", "Sin"] * 2500), target="onnx")
    page(OPEN_ALL)
    assert page("all('*').length") < 5000
    lines = page("all('#listing .code > div').length")
    page("all('#listing .code')[0].scrollTop = 1e6")
    assert page("all('#listing .code > div').length") > lines
    page("const [box] = all('#listing input'); box.value = 'N4999'; box.oninput()")
    assert page("all('#listing .code')[0].innerText").startswith("%v5000: ")
