"""A server for a FastAPI app, on a free port of this machine."""

import contextlib
import socket
import threading

import uvicorn


@contextlib.contextmanager
def hosting(app):
    server = uvicorn.Server(uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=1))
    with socket.create_server(("127.0.0.1", 0)) as listening:
        (thread := threading.Thread(target=server.run, args=([listening],))).start()
        try:
            yield f"http://127.0.0.1:{listening.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join()
