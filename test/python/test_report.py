"""Opens the plan's page in a browser."""

import shutil

import pytest
import torch
from selenium import webdriver
from selenium.webdriver.common.by import By
from torch import nn

import fsdpc
from models import points, squared_error
from plans import plan_of
from programs import require
from ranks import run_ranks

MARKUP = "</script><!--<img src=x onerror=document>'\"é"


@pytest.fixture(scope="module")
def browser():
    require("chromium")
    require("chromedriver")
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    for flag in ("headless", "no-sandbox", "disable-dev-shm-usage", "window-size=1240,1000"):
        options.add_argument(f"--{flag}")
    # The page needs no network, and the browser gets none.
    options.add_argument("--host-resolver-rules=MAP * ~NOTFOUND")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as driver:
        yield driver
        assert driver.get_log("browser") == []


def texts(browser, selector):
    return browser.execute_script(
        "return [...document.querySelectorAll(arguments[0])].map(e => e.textContent)", selector
    )


def test_the_page_shows_the_plan(browser, exported, tmp_path):
    flags = (
        "--micro-batches=20",
        "--memory-budget=1g",
        "--pin=*.layers.*:recompute=all",
        f"--report={tmp_path / 'p.html'}",
    )
    plan = plan_of(exported("llama"), 3, *flags)
    browser.get((tmp_path / "p.html").as_uri())
    assert texts(browser, "#tiles div")[0].startswith(f"Simulated step{1e3 * plan['simulated']['step_seconds']:.3g}")
    assert texts(browser, "#omitted") == ["12 alike micro-batches are left out."]
    assert all(texts(browser, f"[data-lane='simulated {stream}'] rect") for stream in ("compute", "gather", "reduce"))
    assert not texts(browser, "[data-lane^=measured]")
    assert {"activations", "gathered weights", "whole gradients"} == set(texts(browser, "#memory path"))
    assert any(text.startswith("all-gather of root") for text in texts(browser, "#exposed td"))
    assert texts(browser, "#segments td:first-child") == [segment["name"] for segment in plan["segments"]]

    # The root has 8,128 elements, which three ranks hold as shards of 2,720.
    browser.find_element(By.ID, "filter").send_keys("embed")
    owners = [each.get_attribute("title") for each in browser.find_elements(By.CSS_SELECTOR, ".owners span")]
    assert owners == ["rank 0: elements 0 to 2,719", "rank 1: elements 2,720 to 4,039"]

    axis, chart = texts(browser, "#memory > text"), browser.find_element(By.ID, "timeline")
    webdriver.ActionChains(browser).drag_and_drop_by_offset(chart, 60, 0).perform()
    assert texts(browser, "#memory > text") != axis
    browser.find_element(By.ID, "reset").click()
    assert texts(browser, "#memory > text") == axis


def profile_and_report(rank, _size, folder):
    model = nn.Sequential(nn.Linear(7, 5))
    model.add_module(MARKUP, nn.Linear(5, 1))
    trainer = fsdpc.Trainer(model, torch.optim.AdamW(model.parameters()), points(4), squared_error, bucket_bytes=0)
    with trainer.profile() as profile:
        for _ in range(3):
            trainer.step(points(4))
    profile.save_trace(folder / f"trace{rank}")
    if rank == 0:
        trainer.plan().save_report(folder / "p.html", trace=folder / "trace0")
    return str(trainer.plan())


def test_a_measured_trace_stands_beside_the_prediction_and_names_stay_text(browser, tmp_path):
    assert "Simulated step" in run_ranks(2, profile_and_report, tmp_path)[0]

    browser.get((tmp_path / "p.html").as_uri())
    assert texts(browser, "#tiles div")[1].startswith("Measured step")
    assert len(texts(browser, "[data-lane='measured reduce'] rect")) == 2
    assert f"{MARKUP}.weight" in texts(browser, "#parameters td")
    assert not texts(browser, "img")
