"""Real JupyterLab, started by `llmlab lab` with its default settings, in headless Chromium."""

import json
import os
import sys
from contextlib import contextmanager
from pathlib import Path

import nbformat

from tests import peers

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
NO_NEWS = "config/lab/user-settings/@jupyterlab/apputils-extension/notification.jupyterlab-settings"
CURRENT = "jupyterapp.shell.currentWidget"


def write(path, cells):
    """A user's own notebook, of these code cells."""
    cells = [nbformat.v4.new_code_cell(source) for source in cells]
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata=kernel), path)


class Notebook:
    def __init__(self, page, folder):
        self.page, self.folder = page, folder
        self.expect = peers.module("playwright.sync_api").expect
        self.expect.set_options(timeout=60_000)
        self.wait_until_idle()
        self.opened_first = page.evaluate(f"{CURRENT}.context.path")

    def open(self, name):
        """Run another notebook, in place of this one."""
        self.wait_until_idle()
        self.page.evaluate(f"async () => {{ await {CURRENT}.sessionContext.shutdown() }}")
        self.page.evaluate(f"{CURRENT}.dispose()")
        self.command("docmanager:open", path=name)
        self.run_all()
        return self

    def run_all(self):
        self.wait_until_idle()
        self.command("notebook:run-all-cells")
        outputs = [output for cell in self.cells() for output in cell.get("outputs", ())]
        assert [output for output in outputs if "ename" in output] == []

    def wait_until_idle(self):
        self.page.wait_for_function(
            f"window.jupyterapp && {CURRENT}?.sessionContext?.session?.kernel?.status == 'idle'"
        )

    def cells(self):
        return self.page.evaluate(f"{CURRENT}.model.toJSON().cells")

    def python(self, expression):
        """Its value in the kernel, as `repr` gives it."""
        request = {"code": "", "silent": True, "user_expressions": {"it": expression}}
        reply = self.page.evaluate(
            f"async it => (await {CURRENT}.sessionContext.session.kernel.requestExecute(it).done)"
            ".content.user_expressions.it",
            request,
        )
        return reply["data"]["text/plain"] if "data" in reply else reply["evalue"]

    def command(self, name, **arguments):
        self.page.evaluate(
            "async ([n, a]) => { await jupyterapp.commands.execute(n, a) }", [name, arguments]
        )

    def cell(self, source):
        """The code cell that holds this source."""
        code = self.page.locator(".jp-InputArea .cm-content", has_text=source)
        return self.page.locator(".jp-CodeCell").filter(has=code)

    def output(self, source):
        (cell := self.cell(source)).scroll_into_view_if_needed()
        return cell.locator(".jp-OutputArea-output").last

    def photograph(self, output, name=None):
        """It must fit. With LLMLAB_SCREENSHOTS naming a folder, it is saved there in both themes."""
        width, needed = output.evaluate("box => [box.clientWidth, box.scrollWidth]")
        assert needed <= width <= 800
        if name and (folder := os.environ.get("LLMLAB_SCREENSHOTS")):
            self.page.mouse.move(0, 0)
            for theme in ("Dark", "Light"):
                self.command("apputils:change-theme", theme=f"JupyterLab {theme}")
                self.page.wait_for_timeout(1500)
                output.screenshot(path=Path(folder) / f"{name}-{theme.lower()}.png")


@contextmanager
def start(folder):
    """It shows the notebook that `llmlab lab` opens by itself."""
    playwright, chromium = peers.module("playwright.sync_api"), peers.program("chromium")
    url = f"http://127.0.0.1:{(port := peers.free_port())}"
    (folder / NO_NEWS).parent.mkdir(parents=True)
    (folder / NO_NEWS).write_text(json.dumps({"fetchNews": "false"}))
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
        page.goto(f"{url}/?token=test")
        yield Notebook(page, folder / "llmlab-notebooks")
