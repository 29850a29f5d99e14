"""Real Ollama, with a store and a port of the test's own."""

import os
import subprocess
from contextlib import contextmanager

import httpx

from tests import peers


class Ollama:
    def __init__(self, folder):
        self.folder, self.url = folder, f"http://127.0.0.1:{peers.free_port()}"
        self.store = folder / "models"
        own = {"OLLAMA_HOST": self.url, "OLLAMA_NO_CLOUD": "1", "HOME": str(folder)}
        self.options = {"env": os.environ | own | {"OLLAMA_MODELS": str(self.store)}}
        self.options["stdout"] = subprocess.DEVNULL

    def create(self, name, modelfile):
        """Gives the Modelfile's path."""
        (path := self.folder / f"{name}.Modelfile").write_bytes(modelfile.encode())
        command = [peers.program("ollama"), "create", name, "-f", path]
        subprocess.run(command, check=True, stderr=subprocess.DEVNULL, **self.options)
        return path

    def post(self, route, body):
        return httpx.post(self.url + route, json=body, trust_env=False, timeout=120)

    def rendered(self, name, body, route="/v1/chat/completions"):
        """Its prompt, or None if it refuses."""
        answer = self.post(
            route, body | {"model": name, "stream": False, "_debug_render_only": True}
        )
        return (
            answer.json()["_debug_info"].get("rendered_template", "") if answer.is_success else None
        )


@contextmanager
def running(folder):
    ollama = Ollama(folder)
    with peers.serving([peers.program("ollama"), "serve"], ollama.url, **ollama.options):
        yield ollama
