"""A server that runs on a thread of its own, until it is stopped."""

import atexit
import socket
import threading
from typing import Self

import uvicorn

from llmlab.engine.traffic import Traffic
from llmlab.server.about import About
from llmlab.server.app import Routes
from llmlab.server.guard import Guard

GRACE = 2  # seconds, for clients to hear that the server is stopping


class Server(Traffic):
    """What `llmlab.serve` gives. It runs until `stop`, the end of a `with` block, or Python's end."""

    def __init__(self, listener: socket.socket, about: About, guard: Guard, keep: int) -> None:
        host, port = listener.getsockname()[:2]
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
        super().__init__(f"http://{f'[{host}]' if ':' in host else host}:{port}", keep)
        self.context, self._worker = about.desk.context, about.worker
        config = uvicorn.Config(
            Routes(about, guard, self).app(),
            interface="asgi3",
            loop="asyncio",
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            timeout_graceful_shutdown=GRACE,
        )
        self._http = uvicorn.Server(config)
        self._thread = threading.Thread(target=self._http.run, args=[[listener]], daemon=True)
        self._thread.start()
        atexit.register(self.stop)

    def __repr__(self) -> str:
        return f"<Server at {self.url}{'' if self.is_running else ', stopped'}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.stop()

    @property
    def under_way(self) -> int:
        return len(self._worker.tickets)

    def stop(self) -> None:
        """Cancel the requests under way, and free the port. The records stay."""
        self._worker.close()
        self._http.should_exit = True
        self._thread.join()
        self.is_running = False
        atexit.unregister(self.stop)
        self.record()
