"""Starting the server, and stopping all of it."""

import asyncio
import signal
import socket
import sys
from contextlib import suppress

import uvicorn

from medvcd_sdk.serve.access import bind, key_for
from medvcd_sdk.serve.app import App
from medvcd_sdk.serve.workers import Workers


def run_server(workers: Workers, name: str, host: str, port: int) -> None:
    """Serve until Ctrl-C or SIGTERM. If a model's process ends, so does the server, in error."""
    key = key_for(host)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # The socket comes second, or the queue's process would inherit it.
    with suppress(KeyboardInterrupt), workers.running(), bind(host, port) as listener:
        print("Loading the model", file=sys.stderr)
        workers.wait_until_ready()
        listener.listen()
        address = f"[{host}]" if ":" in host else host
        print(f"Serving {name} at http://{address}:{listener.getsockname()[1]}/v1", flush=True)
        asyncio.run(_serve(App(workers, name, key), workers, listener))


async def _serve(app: App, workers: Workers, listener: socket.socket) -> None:
    # An access log would hold each path and query, which the client chooses.
    config = uvicorn.Config(
        app,
        log_level="error",
        access_log=False,
        lifespan="off",
        ws="none",
        timeout_graceful_shutdown=5,
    )
    server = uvicorn.Server(config)

    async def supervise() -> None:
        try:
            while not server.should_exit:
                workers.check_alive()
                await asyncio.sleep(0.2)
        finally:
            server.should_exit = True
            app.turn_away()

    delivering, supervising = map(asyncio.create_task, (workers.deliver(), supervise()))
    await server.serve([listener])
    delivering.cancel()
    await supervising
