"""Real JupyterLab, started by `llmlab lab`, in headless Chromium."""

import json
import os
import sys
from contextlib import contextmanager
from pathlib import Path

from tests import peers

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
SETTINGS = {
    "notebook-extension/tracker": {"windowingMode": "none"},  # draw cells that are off the screen
    "apputils-extension/notification": {"fetchNews": "false"},
}


class Notebook:
    def __init__(self, page):
        self.page = page
        self.expect = peers.module("playwright.sync_api").expect
        self.expect.set_options(timeout=60_000)

    def run_all(self):
        self.page.locator(".jp-Notebook .jp-CodeCell").first.wait_for()
        self.page.wait_for_function(
            "jupyterapp.shell.currentWidget?.sessionContext?.session?.kernel?.status == 'idle'"
        )
        self.command("notebook:run-all-cells")
        errors = self.page.evaluate(
            "jupyterapp.shell.currentWidget.model.toJSON().cells"
            ".flatMap(cell => cell.outputs ?? []).filter(output => output.ename)"
        )
        assert errors == []

    def command(self, name, **arguments):
        self.page.evaluate(
            "async ([n, a]) => { await jupyterapp.commands.execute(n, a) }", [name, arguments]
        )

    def output(self, source):
        """The output of the code cell that holds this source."""
        cell = self.page.locator(".jp-CodeCell").filter(
            has=self.page.locator(".cm-content", has_text=source)
        )
        return cell.locator(".jp-OutputArea-output").last

    def photograph(self, output, name):
        """It must fit. With LLMLAB_SCREENSHOTS naming a folder, it is saved there in both themes."""
        width, needed = output.evaluate("box => [box.clientWidth, box.scrollWidth]")
        assert needed <= width <= 800
        if folder := os.environ.get("LLMLAB_SCREENSHOTS"):
            self.page.mouse.move(0, 0)
            for theme in ("Dark", "Light"):
                self.command("apputils:change-theme", theme=f"JupyterLab {theme}")
                self.page.wait_for_timeout(1500)
                output.screenshot(path=Path(folder) / f"{name}-{theme.lower()}.png")


@contextmanager
def lab(folder, notebook=None):
    """With no `notebook`, the one that `llmlab lab` opens by itself."""
    playwright, chromium = peers.module("playwright.sync_api"), peers.program("chromium")
    url = f"http://127.0.0.1:{(port := peers.free_port())}"
    for name, value in SETTINGS.items():
        path = folder / f"config/lab/user-settings/@jupyterlab/{name}.jupyterlab-settings"
        path.parent.mkdir(parents=True)
        path.write_text(json.dumps(value))
    private = {f"JUPYTER_{name.upper()}_DIR": str(folder / name) for name in ("config", "data")}
    command = [sys.executable, "-m", "llmlab", "lab", "--no-browser", "--allow-root"]
    command += ["--ip=127.0.0.1", "--port", str(port), "--IdentityProvider.token=test"]
    command += ["--LabApp.expose_app_in_browser=True", "--LabApp.news_url=None"]
    command += ["--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate"]
    command += ["--LabApp.extension_manager=readonly"]
    with (
        peers.serving(command, f"{url}/api", cwd=folder, env=os.environ | private),
        playwright.sync_playwright() as driver,
    ):
        browser = driver.chromium.launch(executable_path=chromium, args=QUIET)
        page = browser.new_page(viewport={"width": 1200, "height": 1500})
        page.goto(f"{url}/{f'lab/tree/{notebook}' if notebook else ''}?token=test")
        yield Notebook(page)
