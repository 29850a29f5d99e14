"""The widgets outside JupyterLab: in Notebook 7 and Voila, in Chromium and Firefox, with no theme.

Playwright drives only its own build of Firefox, so these use Selenium.
"""

import os
import re
import sys
from pathlib import Path

import pytest

from tests import peers
from tests.browser import jupyterlab

CELLS = [
    "import llmlab\nmodel = llmlab.load({path!r}, kernels='numpy')",
    "prompt = model.prompt([{{'role': 'user', 'content': 'hello'}}])\nllmlab.explore(prompt)",
    "run = llmlab.Context(model).complete(prompt, max_tokens=6, seed=0, ignore_eos=True)",
    "llmlab.explore(run)",
    "llmlab.explore(run.trace())",
    "llmlab.explore(model.activations('hello world'))",
    "llmlab.explore(llmlab.diagnose(model, stop='<|im_start|>'))",
    "llmlab.explore(model)",
]
# Takes every theme variable away, and makes the page dark, as some hosts are.
NO_THEME = """
const names = [...getComputedStyle(document.documentElement)].filter((name) => name.startsWith("--jp-"));
const style = document.createElement("style");
style.textContent = `.llmlab, .llmlab-editor {${names.map((name) => `${name}: initial`).join(";")}}
  .llmlab-widget .jupyter-widgets {color: inherit}
  .llmlab-widget.llmlab-widget {background: rgb(30, 30, 30); color: rgb(221, 221, 221)}`;
document.head.append(style);
return names.length;
"""


@pytest.fixture(scope="module", params=["notebook", "voila"])
def host(request, tmp_path_factory, tiny_path):
    """The host's name, and the address of a notebook in it."""
    peers.module(name := request.param)
    folder, port = tmp_path_factory.mktemp(name), peers.free_port()
    jupyterlab.write(folder / "all.ipynb", [cell.format(path=str(tiny_path)) for cell in CELLS])
    private = {f"JUPYTER_{each.upper()}_DIR": str(folder / each) for each in ("config", "data")}
    url, command = (
        f"http://127.0.0.1:{port}",
        [sys.executable, "-m", name, "--no-browser", f"--port={port}"],
    )
    if name == "voila":
        command, page = [*command, "--Voila.ip=127.0.0.1"], "voila/render/all.ipynb"
    else:
        command += ["--allow-root", "--ip=127.0.0.1", "--IdentityProvider.token=test"]
        command += ["--JupyterNotebookApp.expose_app_in_browser=True"]
        page = "notebooks/all.ipynb?token=test"
    ready = url if name == "voila" else f"{url}/api"
    with peers.serving(command, ready, cwd=folder, env=os.environ | private):
        yield name, f"{url}/{page}"


@pytest.fixture(params=["chromium", "firefox"])
def browser(request):
    webdriver = peers.module("selenium.webdriver")
    if request.param == "firefox":
        options = webdriver.FirefoxOptions()
        options.binary_location, flags = peers.program("firefox-esr"), ["-headless"]
        start, service = webdriver.Firefox, webdriver.FirefoxService(peers.program("geckodriver"))
    else:
        options = webdriver.ChromeOptions()
        options.binary_location = peers.program("chromium")
        flags = ["--headless", *jupyterlab.QUIET, *["--no-sandbox"] * (os.geteuid() == 0)]
        start, service = webdriver.Chrome, webdriver.ChromeService(peers.program("chromedriver"))
    for flag in flags:
        options.add_argument(flag)
    with start(options, service) as driver:
        driver.set_window_size(1100, 4000)
        yield driver


def until(browser, script):
    waiting = peers.module("selenium.webdriver.support.wait").WebDriverWait(browser, 30, 0.1)
    helpers = (
        "const all = (css) => [...document.querySelectorAll(css)], widgets = all('.llmlab-widget');"
    )
    return waiting.until(lambda _: browser.execute_script(f"{helpers} return {script}"), script)


def press(browser, *keys):
    peers.module("selenium.webdriver").ActionChains(browser).send_keys(*keys).perform()


def test_the_widgets_work_by_mouse_and_keyboard_with_no_theme(host, browser):
    (name, url), keys = host, peers.module("selenium.webdriver").Keys
    browser.get(url)
    if name == "notebook":
        until(
            browser,
            f"window.jupyterapp && {jupyterlab.CURRENT}?.sessionContext?.session?.kernel?.status == 'idle'",
        )
        browser.execute_script("jupyterapp.commands.execute('notebook:run-all-cells')")
    until(browser, "widgets.length == 6 && widgets.every((each) => each.querySelector('.live *'))")
    assert until(browser, "all('.saved').map((each) => each.checkVisibility())") == [False] * 6
    assert browser.execute_script(NO_THEME) > 50
    shown = "all('.live .head, .live .tok, .llmlab-editor').map((it) => getComputedStyle(it).color)"
    assert all(re.search(r"221, 221, 221|(0.86\d+ ){3}", each) for each in until(browser, shown))

    until(browser, "widgets[0].querySelector('textarea[placeholder=Text]')").send_keys(
        keys.END, " <b>x"
    )
    until(browser, "widgets[0].querySelector('.text').textContent.includes('hello·<b>x')")
    until(browser, "widgets[0].querySelector('.cm-content')").click()
    press(browser, keys.PAGE_UP, keys.HOME, "dd")
    until(browser, "widgets[0].querySelector('.text').textContent.includes('dd')")

    until(browser, "widgets[1].querySelector('[data-pick=\"step:1\"]')").click()
    until(browser, "widgets[1].querySelector('[data-pick=\"step:1\"].picked')")
    press(browser, "xdd", keys.RIGHT, keys.ENTER)  # those letters would cut the cell, or delete it
    until(browser, "widgets[1].querySelector('[data-pick=\"step:2\"].picked')")

    until(browser, "widgets[2].querySelector('[aria-label=\"Move temperature\"]')").send_keys(
        keys.HOME
    )
    until(browser, "widgets[2].querySelector('[role=status]').textContent.includes('is now 1 of')")
    until(browser, "widgets[3].querySelector('[data-pick=\"head:2\"]')").click()
    until(browser, "widgets[3].querySelector('[data-pick=\"head:2\"].picked')")
    until(browser, "widgets[4].querySelector('details[open] [data-pick=\"card:0\"]')").send_keys(
        keys.ENTER
    )
    until(browser, "widgets[4].querySelector('details:not([open]) [data-pick=\"card:0\"]')")
    assert (
        until(browser, "widgets.map((each) => each.scrollWidth <= each.clientWidth)") == [True] * 6
    )
    if folder := os.environ.get("LLMLAB_SCREENSHOTS"):
        browser.save_screenshot(Path(folder) / f"{name}-{browser.name}.png")
