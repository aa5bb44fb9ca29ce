"""The HTML report, in a real browser. Any script error fails a test."""

import dataclasses
import math
import os
import shutil

import pytest
import torch
import torch.nn.functional as F
import torchvision
import transformers
from selenium import webdriver
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.common.by import By
from support.checks import Net, calibrated, images
from torch import nn

import fxquant
from fxquant.cli.main import main
from fxquant.ir.rows import Row

HOSTILE = "</script><img src=x onerror=alert(1)>__STYLE__"
IN_SIGHT = """
const box = arguments[0].getBoundingClientRect(), y = box.top + Math.min(box.height / 2, 10);
return box.left >= 0 && arguments[0].contains(document.elementFromPoint(box.left + 10, y));
"""


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    binary, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not ((binary and driver) or os.environ.get("CI")):
        pytest.skip("needs chromium and chromedriver on PATH")
    options = webdriver.ChromeOptions()
    options.binary_location = binary
    flags = [
        "headless",
        "disable-gpu",
        "disable-quic",
        "no-first-run",
        "disable-background-networking",
    ]
    flags += [
        "disable-component-update",
        "disable-sync",
        f"user-data-dir={tmp_path_factory.mktemp('profile')}",
    ]
    for flag in flags + ["no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0):
        options.add_argument(f"--{flag}")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as browser:
        yield browser


class Page:
    def __init__(self, browser, folder):
        self.browser, self.path = browser, folder / "page.html"

    def open(self, text, width=1280, scheme="light"):
        size = {"width": width, "height": 800, "deviceScaleFactor": 1, "mobile": False}
        features = [{"name": "prefers-color-scheme", "value": scheme}]
        self.browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", size)
        self.browser.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": features})
        self.path.write_text(text, "utf-8")
        self.browser.get(self.path.as_uri())

    def all(self, selector):
        return self.browser.find_elements(By.CSS_SELECTOR, selector)

    def one(self, selector):
        return self.all(selector)[0]

    def texts(self, selector):
        script = "return [...document.querySelectorAll(arguments[0])].map(e => e.textContent)"
        return self.browser.execute_script(script, selector)

    def press(self, *keys):
        ActionChains(self.browser).send_keys(*keys).perform()

    def value(self, expression):
        return self.browser.execute_script(f"return {expression}")

    def shows(self, selector):
        return self.browser.execute_script(IN_SIGHT, self.one(selector))

    def errors(self):
        return [each for each in self.browser.get_log("browser") if each["level"] == "SEVERE"]

    @property
    def selected(self):
        return self.one("#selected").text


@pytest.fixture
def page(browser, tmp_path):
    yield (opened := Page(browser, tmp_path))
    assert opened.value("performance.getEntriesByType('resource').length") == 0
    browser.get("about:blank")
    assert not opened.errors()


@pytest.fixture(scope="module")
def pages():
    """Each with the name of a layer that is folded away at first."""
    torch.manual_seed(0)
    cnn = torchvision.models.DenseNet(8, (6, 12), 8, num_classes=4)
    config = transformers.GPT2Config(vocab_size=100, n_embd=32, n_layer=4, n_head=2)
    decoder, ids = transformers.GPT2LMHeadModel(config).eval(), torch.randint(100, (1, 8))
    blocks = [nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 32)) for _ in range(20)]
    for block in blocks:
        for layer in block:
            nn.init.orthogonal_(layer.weight)
    for tensor in blocks[12][0].parameters():
        tensor.data[1] = tensor.data[0]
    blocks[12][1].weight.data[:, :2] = torch.tensor([400.0, -400.0])
    ruined, x = fxquant.auto_prepare(nn.Sequential(*blocks)), torch.randn(64, 32)
    fxquant.calibrate(ruined, [x], balance=False, check_accuracy=False)
    return {
        "cnn": (
            fxquant.inspect(cnn, torch.randn(1, 3, 32, 32)).to_html(),
            "features.denseblock2.denselayer11.conv2",
        ),
        "transformer": (fxquant.inspect(decoder, ids).to_html(), "transformer.h.3.mlp.c_fc"),
        "comparison": (
            fxquant.inspect(ruined, x).to_html(None, fxquant.compare(ruined, [x])),
            "17.1",
        ),
    }


@pytest.fixture
def prepared():
    def body(m, x):
        return getattr(m, HOSTILE)(F.interpolate(m.block(x), scale_factor=2, mode="bilinear"))

    block = nn.Sequential(nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4), nn.ReLU())
    model = Net(body, block=block, **{HOSTILE: nn.Conv2d(4, 4, 1)})
    return calibrated(model, images(), example=True)


@pytest.mark.parametrize("width", [390, 1280])
@pytest.mark.parametrize("kind", ["cnn", "transformer", "comparison"])
def test_a_layer_is_reached_by_keyboard_alone(page, pages, kind, width):
    text, layer = pages[kind]
    page.open(text, width)
    assert len(page.all(".row")) < 30
    assert page.value("document.documentElement.scrollWidth") <= width
    for _ in range(8):
        if page.value("document.activeElement.id") != "filter":
            page.press(Keys.TAB)
    page.press(layer)
    assert page.selected == layer and page.shows("#selected") and page.shows(".row.selected")
    assert "test_page.py" in page.one("#details").text or kind != "comparison"


def test_a_script_error_is_noticed(page, pages):
    page.open(pages["cnn"][0].replace("showOverview();", "showNothing();"))
    assert "showNothing" in page.errors()[0]["message"]


def test_the_filter_narrows_takes_words_and_steps_through(page, pages):
    page.open(pages["cnn"][0])
    page.press("/", ".CONV2 denseblock1")
    assert len(page.all(".op")) == 6 and page.one("#count").text.startswith("6 of ")
    page.press(Keys.ENTER, Keys.ARROW_DOWN)
    assert page.selected == "features.denseblock1.denselayer3.conv2"
    page.press(*[Keys.ARROW_UP] * 3)
    assert page.selected == "features.denseblock1.denselayer6.conv2"
    page.one("#canvas").send_keys(Keys.ARROW_LEFT, Keys.ARROW_LEFT, Keys.ARROW_LEFT)
    assert page.selected == "features.denseblock1"
    page.press("/", "?", Keys.ENTER)
    assert not page.all(".row")


def test_blocks_unfold_by_the_arrow_keys(page, pages):
    page.open(pages["transformer"][0])
    page.one("#canvas").send_keys(Keys.HOME)
    for _ in range(80):
        if page.selected != "transformer.h.0.mlp.c_fc":
            page.press(Keys.ARROW_RIGHT, Keys.ARROW_DOWN)
    assert page.selected == "transformer.h.0.mlp.c_fc" and page.all(".edge.chosen")
    assert "▸ c_fc" in page.texts(".name")
    page.press(Keys.ARROW_LEFT, Keys.ARROW_LEFT)
    assert page.selected == "transformer.h.0.mlp" and "▸ c_fc" not in page.texts(".name")


def test_the_table_sorts_and_shares_its_selection_with_the_graph(page, pages):
    page.open(pages["cnn"][0])
    page.one("input[value=table]").click()
    column = page.texts("#columns button").index("MACs")
    page.all("#columns button")[column].click()
    macs = [int(t.replace(",", "")) for t in page.texts(f".row > :nth-child({column + 1})") if t]
    assert len(macs) > 30 and macs == sorted(macs, reverse=True)
    name = page.texts(".row > :nth-child(2)")[3]
    page.all(".row > :nth-child(1)")[3].click()
    page.one("input[value=graph]").click()
    assert page.selected == name and page.shows(".row.selected.op")


def test_a_reason_lists_its_ops(page, pages):
    page.open(pages["transformer"][0])
    (button,) = (each for each in page.all("#reasons button") if "layer_norm" in each.text)
    button.click()
    assert page.texts(".row > :nth-child(3)") == ["layer_norm"] * 9


def test_the_controls_and_the_view_agree_after_back(page, pages):
    page.open(pages["cnn"][0])
    page.value("addEventListener('unload', () => {})")  # so that the page is loaded again
    page.one("input[value=float]").click()
    page.one("#filter").send_keys("transition")
    before = page.texts(".row")
    page.browser.get("about:blank")
    page.browser.back()
    assert page.one("#filter").get_attribute("value") == "transition"
    assert not page.one("input[value=float]").is_selected() and page.texts(".row") == before


@pytest.mark.parametrize("width", [390, 1280])
def test_the_damage_comes_first(page, pages, width):
    page.open(pages["comparison"][0], width)
    assert page.shows("#verdict.ruined") and page.shows(".damage")
    bars = [bar.size["width"] for bar in page.all(".damage i")]
    assert page.one(".damage .link").text == "12.1" and bars[0] > 2 * bars[1]
    page.one("#filter").send_keys("3.0")
    page.one(".damage").click()
    assert page.selected == "12.1" and page.shows(".row.selected.ruined")


def test_no_figure_leaves_the_page_blank(page, prepared):
    found = fxquant.compare(prepared, [images()])
    odd = {"alone_db": math.nan, "accumulated_db": -math.inf, "clipped": math.nan}
    layers = [dataclasses.replace(layer, **odd) for layer in found.layers]
    layers.append(dataclasses.replace(found.layers[0], name="of another model"))
    page.open(fxquant.inspect(prepared).to_html(None, fxquant.Comparison(layers, math.nan)))
    assert "not finite" in page.one("#verdict").text and len(page.all(".op.ruined")) == 2
    page.open(dataclasses.replace(fxquant.inspect(prepared), ops=[]).to_html())
    page.one("input[value=table]").click()
    assert page.one("#count").text == "0 ops"


def test_names_stay_text_and_folders_are_left_out(page, prepared):
    report = fxquant.inspect(prepared)
    report.summary["notes"] += ["See /home/a b/net.py:3 and C:\\Users\\c\\d.npy, a / b / c or a/b."]
    page.open(text := report.to_html(None, fxquant.compare(prepared, [images()])))
    assert os.path.dirname(__file__) not in text
    assert "See net.py:3 and d.npy, a / b / c or a/b." in page.one("#summary").text
    page.one(".op.float").click()
    assert "no int8 bilinear resize" in page.one("#details").text
    page.all(".op")[-1].click()
    assert page.selected == HOSTILE and not page.all("img")


def test_the_theme_follows_the_system(page, pages):
    def brightness(scheme):
        page.open(pages["cnn"][0], scheme=scheme)
        return int(page.one("body").value_of_css_property("background-color")[5:].split(",")[0])

    assert brightness("dark") < 50 and brightness("light") > 200


def test_ten_thousand_ops_have_few_elements(page, prepared):
    rows = [Row(f"op{i}", "add", "float", inputs=[f"op{i // 2}"]) for i in range(10000)]
    page.open(dataclasses.replace(fxquant.inspect(prepared), ops=rows).to_html())
    page.press("/", "op9999")
    assert page.selected == "op9999"
    page.one("#details .link").click()
    assert page.selected == "op4999" and page.shows(".row.selected") and len(page.all(".row")) < 100


def test_timings_and_repairs_are_shown(page, tmp_path, planted):
    (tmp_path / "net.py").write_text("from torch import nn\nnet = nn.Sequential(nn.Linear(4, 4))")
    flags = ["--input", "2x4", "--profile", "--benchmark", "--html", str(tmp_path / "r.html")]
    assert main([f"{tmp_path / 'net.py'}:net", *flags]) == 0
    page.open((tmp_path / "r.html").read_text("utf-8"))
    assert len(page.all("#tables section")) == 2 and "float takes" in page.one("#tables").text
    outcome = fxquant.Outcome.of(fxquant.quantize(*planted, min_sqnr=20))
    page.open(fxquant.inspect(planted[0], config=outcome.config).to_html(outcome=outcome))
    assert "Goal met" in page.one("#tables").text and len(page.all("#tables tr")) > 2


def test_the_notebook_view_is_the_page_in_a_frame(page, prepared):
    page.open(fxquant.inspect(prepared)._repr_html_(), 700)
    page.browser.switch_to.frame(0)
    assert len(page.all(".op")) == 5
