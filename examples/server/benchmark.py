"""Measures `medvcd serve`. It starts its own server on loopback, and needs the `openai` package.

    python examples/server/benchmark.py speed    # A lone request beside `ask`; then eight clients.
    python examples/server/benchmark.py same     # Batched replies beside those of `ask`.
    python examples/server/benchmark.py memory   # 1,000 mixed requests.

Each request shows an image of its own, so that no cache helps.
"""

import argparse
import base64
import functools
import io
import itertools
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from statistics import median

import openai
import psutil
from PIL import Image

import medvcd_sdk
from medvcd_sdk.samples import DEMO_MODEL, demo_image

QUESTION = "Describe this image in detail."
CLIENTS = 8


def image(number):
    """The sample MR slice as a PNG file, turned by an angle of its own."""
    file = io.BytesIO()
    scan = medvcd_sdk.read_image(demo_image())
    scan.rotate(number * 7.3, Image.Resampling.BILINEAR).save(file, "PNG", compress_level=1)
    return file.getvalue()


def chat(client, file, **settings):
    url = "data:image/png;base64," + base64.b64encode(file).decode()
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": QUESTION}]
    messages = [{"role": "user", "content": parts}]
    return client.chat.completions.create(model="model", messages=messages, **settings)


def timed(work, *arguments, **settings):
    start = time.perf_counter()
    return work(*arguments, **settings), time.perf_counter() - start


def together(client, files, tokens):
    with ThreadPoolExecutor(CLIENTS) as clients:
        return list(clients.map(lambda file: chat(client, file, max_tokens=tokens), files))


def speed(client, vlm, tokens, pairs=4, each=2):
    warm, *files = map(image, range(1 + pairs + each * CLIENTS))
    vlm.ask(warm, QUESTION, max_new_tokens=8)
    chat(client, warm, max_tokens=8)
    direct, served, written = [], [], 0
    for file in files[:pairs]:
        direct.append(timed(vlm.ask, file, QUESTION, max_new_tokens=tokens)[1])
        reply, seconds = timed(chat, client, file, max_tokens=tokens)
        served.append(seconds)
        written += reply.usage.completion_tokens
    added = [100 * (over / bare - 1) for over, bare in zip(served, direct, strict=True)]
    print(f"Lone request: ask {median(direct):.2f} s, server {median(served):.2f} s")
    print(
        f"Added: {median(added):+.1f}% (median of {pairs}; {min(added):+.1f} to {max(added):+.1f})"
    )
    replies, seconds = timed(together, client, files[pairs:], tokens)
    one, all = written / sum(served), sum(r.usage.completion_tokens for r in replies) / seconds
    print(f"Tokens a second: one client {one:.1f}, {CLIENTS} clients {all:.1f} ({all / one:.2f}x)")


def same(client, vlm, tokens, count=CLIENTS):
    files = list(map(image, range(count)))
    equal = 0
    for file, reply in zip(files, together(client, files, tokens), strict=True):
        alone, batched = vlm.ask(file, QUESTION, max_new_tokens=tokens), reply.choices[0].message
        equal += alone.text == batched.content
        if alone.text != batched.content:
            pairs = enumerate(itertools.zip_longest(alone.text, batched.content))
            shared = next(place for place, (one, other) in pairs if one != other)
            print(f"  They part at character {shared} of {len(alone.text)}.")
    print(f"{equal} of {count} batched replies equal ask's, in {vlm.model.dtype}")


def memory(client, server, images=1000, count=1000, every=200):
    kinds = itertools.cycle(
        [
            {},
            {"stream": True},
            {"logprobs": True, "top_logprobs": 5},
            {"temperature": 0.8, "seed": 1},
            {"stop": ["."]},
            {"extra_body": {"method": "vcd"}},
            {"extra_body": {"method": "medvcd-grounded"}},
            {"extra_body": {"choices": ["CT", "MRI"]}},
            {"extra_body": {"method": "no such method"}},
            {"truncated": True},
            {"stream": True, "leaves": True},
        ]
    )

    file_of = functools.cache(image)

    def send(number, kind):
        settings = {"max_tokens": 4 + number % 13, **kind}
        file = file_of(number % images)[: 900 if settings.pop("truncated", False) else None]
        leaves = settings.pop("leaves", False)
        try:
            reply = chat(client, file, **settings)
        except openai.BadRequestError:
            return "refused"
        if settings.get("stream"):
            with reply:
                list(itertools.islice(reply, 1 if leaves else None))
        return "left" if leaves else "answered"

    outcomes = []
    for start in range(0, count, every):
        with ThreadPoolExecutor(CLIENTS) as clients:
            outcomes += clients.map(send, range(start, start + every), kinds)
        processes = [server, *server.children(recursive=True)]
        held = sum(process.memory_info().rss for process in processes) / 2**20
        print(f"After {len(outcomes):,} requests: {held:,.1f} MiB in all processes")
    print(", ".join(f"{outcomes.count(kind)} {kind}" for kind in sorted(set(outcomes))))


@contextmanager
def serving(model, dtype):
    command = [sys.executable, "-m", "medvcd_sdk", "serve", "--model", model, "--name", "model"]
    command += ["--port", "0", "--dtype", dtype, "--processor", "do_image_splitting=false"]
    with psutil.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            yield server
        finally:
            server.terminate()


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("what", choices=["speed", "same", "memory"])
    parser.add_argument("--model", default=DEMO_MODEL, help="A SmolVLM checkpoint.")
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--tokens", type=int, default=64, help="The most in a reply.")
    parser.add_argument("--images", type=int, default=1000, help="For memory: how many differ.")
    given = parser.parse_args()
    with serving(given.model, given.dtype) as server:
        if given.what != "memory":
            one_tile = {"do_image_splitting": False}
            vlm = medvcd_sdk.load(given.model, dtype=given.dtype, processor_kwargs=one_tile)
        if not (ready := server.stdout.readline()):
            sys.exit("The server did not start.")
        key = os.environ.get("MEDVCD_API_KEY", "none")
        client = openai.OpenAI(base_url=ready.split()[-1], api_key=key, max_retries=0)
        if given.what == "memory":
            memory(client, server, given.images)
        else:
            {"speed": speed, "same": same}[given.what](client, vlm, given.tokens)


if __name__ == "__main__":
    main()
