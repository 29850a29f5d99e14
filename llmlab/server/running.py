"""A server that runs on a thread of its own, until it is stopped."""

import asyncio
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


class _Http(uvicorn.Server):
    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Hang up on clients that have stopped sending or reading, so that their requests end.

        uvicorn's own time limit would cancel those requests, and log a traceback for each.
        """
        asyncio.get_running_loop().call_later(GRACE, self._hang_up)
        await super().shutdown(sockets)

    def _hang_up(self) -> None:
        for connection in list(self.server_state.connections):
            connection.transport.abort()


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
        )
        self._http = _Http(config)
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
