"""Start the contenders' servers on loopback, and time their answers."""

import json
import os
import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from http.client import HTTPConnection
from pathlib import Path

from benchmarks.speed.contenders import Contender
from benchmarks.speed.records import Record

_SAMPLING = {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0}


@contextmanager
def running(command: list[str], checkout: Path, stdout: int) -> Iterator[subprocess.Popen[bytes]]:
    environment = os.environ | {"PYTHONPATH": str(checkout)}
    with subprocess.Popen(
        command, stdout=stdout, stderr=subprocess.DEVNULL, cwd=checkout, env=environment
    ) as process:
        try:
            yield process
        finally:
            process.kill()


class Servers(ExitStack):
    """They stop when it closes."""

    def __init__(self, contenders: list[Contender]) -> None:
        super().__init__()
        self._started: dict[tuple[object, ...], tuple[int, subprocess.Popen[bytes]]] = {}
        for contender in contenders:
            self.start(contender)

    def start(self, contender: Contender) -> None:
        """It waits for the server, as many that load at once could run out of memory."""
        if (key := (contender.command, contender.checkout)) not in self._started:
            with socket.create_server(("127.0.0.1", 0)) as free:
                port = free.getsockname()[1]
            command = [*contender.command, "--port", str(port)]
            process = self.enter_context(running(command, contender.checkout, subprocess.DEVNULL))
            self._started[key] = port, process
            self._wait_for(port, process)

    @staticmethod
    def _wait_for(port: int, process: subprocess.Popen[bytes]) -> None:
        while process.poll() is None:
            with suppress(OSError), closing(HTTPConnection("127.0.0.1", port)) as connection:
                connection.request("GET", "/health")
                if connection.getresponse().status == 200:
                    return
            time.sleep(0.05)
        raise RuntimeError(f"this ended with {process.returncode}: {process.args!r}")

    def peak_bytes(self, contender: Contender) -> int:
        _, process = self._started[contender.command, contender.checkout]
        status = Path(f"/proc/{process.pid}/status").read_text()
        return 1024 * int(status.partition("VmHWM:")[2].split()[0])

    def ask(
        self,
        contender: Contender,
        prompt: list[int],
        tokens: int,
        seed: int | None,
        **fields: object,
    ) -> Record:
        """`first` and `wall` are the caller's seconds. `seconds` are the server's, for `tokens`."""
        port, _ = self._started[contender.command, contender.checkout]
        is_ours = contender.family == "mentored"
        route, length = (
            ("/v1/completions", "max_tokens") if is_ours else ("/completion", "n_predict")
        )
        body = {"prompt": prompt, length: tokens, "stream": True, **_SAMPLING}
        body |= contender.fields | fields | ({} if seed is None else {"seed": seed})
        times, began = [], time.perf_counter()
        with closing(HTTPConnection("127.0.0.1", port, timeout=900)) as connection:
            connection.request(
                "POST", route, json.dumps(body), {"Content-Type": "application/json"}
            )
            response = connection.getresponse()
            if response.status != 200:
                raise RuntimeError(f"{contender.name}: {response.read().decode()}")
            for line in response:
                if line.startswith(b"data: {"):
                    times.append(time.perf_counter() - began)
                    last = json.loads(line.removeprefix(b"data: "))
        if (timings := last.get("timings")) is None:
            raise RuntimeError(f"{contender.name} ended with {last}")
        # A peer's clock starts after its first token, which comes with the prompt.
        timed = timings["predicted_n"] - (not is_ours)
        return {
            "tokens": timed,
            "seconds": round(timings["predicted_ms"] / 1000, 4),
            "rounds": timed - timings.get("draft_n_accepted", 0),
            "prefilled": timings["prompt_n"],
            "first": round(times[0], 4),
            "wall": round(times[-1], 4),
            "chosen": {key: last.get("mentored", {}).get(key) for key in ("dtype", "rule")},
        }
