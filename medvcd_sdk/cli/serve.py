"""`medvcd serve`."""

from functools import partial
from importlib.util import find_spec
from typing import TYPE_CHECKING, Annotated, Any

import typer

from medvcd_sdk.cli import options
from medvcd_sdk.cli.verify import ModelIfNeeded, load_verifier
from medvcd_sdk.errors import OptionError, UnsupportedError

if TYPE_CHECKING:
    from medvcd_sdk.serve.answering import Served

_RANGES = {"port": (0, 65535), "batch_size": (1, 256), "queue": (1, 4096), "copies": (1, 64)}
_option = partial(typer.Option, rich_help_panel="Server")


@options.takes(options.MODEL, options.CALIBRATION, options.SPEED)
def serve(
    context: typer.Context,
    model: ModelIfNeeded = None,
    method: options.MethodName = "medvcd",
    host: Annotated[str, _option(help="Any but loopback needs MEDVCD_API_KEY.")] = "127.0.0.1",
    port: Annotated[int, _option(help="0 takes any free port.")] = 8000,
    name: Annotated[
        str | None, _option(help="The model's name to clients, if not --model.")
    ] = None,
    batch_size: Annotated[int, _option(help="The most requests answered together.")] = 8,
    queue: Annotated[int, _option(help="The most requests waiting or being answered.")] = 64,
    copies: Annotated[int, _option(help="Copies of the model on each device.")] = 1,
    synonyms: options.Synonyms = None,
) -> None:
    """Answer over HTTP, in OpenAI's chat protocol, and check reports at /v1/verify."""
    if not (model or context.params["calibration"]):
        raise OptionError("Name a --model or, only to check reports, a --calibration.")
    for setting, (least, most) in _RANGES.items():
        if not least <= context.params[setting] <= most:
            raise OptionError(f"--{setting.replace('_', '-')} must be from {least} to {most}.")
    if not find_spec("litserve"):
        raise UnsupportedError("The server needs its extra: pip install 'medvcd-sdk[serve]'")
    from medvcd_sdk.serve.running import run_server
    from medvcd_sdk.serve.workers import Workers

    workers = Workers(
        partial(_load, dict(context.params)),
        gpus=0 if context.params["device_map"] else _count_gpus(),
        copies=copies,
        batch_size=batch_size,
        places=queue,
    )
    run_server(workers, name or model or "verify", host, port)


def _count_gpus() -> int:
    import torch

    return torch.cuda.device_count()


def _load(given: dict[str, Any], device: str) -> "Served":
    if device != "cpu":
        import torch

        from medvcd_sdk.vlm.placement import default_device

        if torch.cuda.is_available():
            torch.cuda.set_device(device)  # Or every worker would also take memory on the first.
        default_device()  # Says why, if torch cannot use the GPU.
        given = given | {"device_map": device}
    if not given["model"]:
        return load_verifier(given)
    vlm = options.load_model(given, options.one_method(given["method"]))
    vlm.replier()  # Refuses a model that writes no text.
    return vlm
