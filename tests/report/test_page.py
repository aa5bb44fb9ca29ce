"""The HTML report, in a real browser."""

import os
import shutil

import pytest
import torch.nn.functional as F
from selenium import webdriver
from selenium.webdriver.common.by import By
from support.checks import Net, calibrated, images
from torch import nn

import fxquant

HOSTILE = "</script><img src=x onerror=alert(1)>"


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
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as browser:
        yield browser


@pytest.fixture
def prepared():
    def body(m, x):
        return getattr(m, HOSTILE)(F.interpolate(m.block(x), scale_factor=2, mode="bilinear"))

    block = nn.Sequential(nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4), nn.ReLU())
    return calibrated(
        Net(body, block=block, **{HOSTILE: nn.Conv2d(4, 4, 1)}), images(), example=True
    )


def test_graph_filter_and_details(browser, prepared, tmp_path):
    fxquant.inspect(prepared).to_html(tmp_path / "r.html", fxquant.compare(prepared, [images()]))
    browser.get((tmp_path / "r.html").as_uri())

    def find(selector):
        return browser.find_elements(By.CSS_SELECTOR, selector)

    assert [len(find(s)) for s in (".op.quantized", ".op.float", ".fusion", ".island", "img")] == [
        4,
        1,
        1,
        1,
        0,
    ]
    assert len({box.value_of_css_property("fill") for box in find(".op rect")}) == 2
    find(".op.float")[0].click()
    assert (
        "no int8 bilinear resize" in find("#details")[0].text
        and "test_page.py" in find("#details")[0].text
    )
    find(".op")[-1].click()
    assert find("#selected")[0].text == HOSTILE
    find("#filter")[0].send_keys("BLOCK")
    assert len(find(".op:not(.dimmed)")) == 3 and find("#count")[0].text == "3 of 5 ops"
    assert len(find("#comparison div")) == 2
    assert browser.execute_script("return performance.getEntriesByType('resource').length") == 0


def test_the_notebook_view_is_the_page_in_a_frame(browser, prepared, tmp_path):
    (tmp_path / "cell.html").write_text(fxquant.inspect(prepared)._repr_html_(), "utf-8")
    browser.get((tmp_path / "cell.html").as_uri())
    browser.switch_to.frame(0)
    assert len(browser.find_elements(By.CSS_SELECTOR, ".op")) == 5
