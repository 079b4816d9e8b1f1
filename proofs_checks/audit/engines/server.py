"""An engine behind the OpenAI completions API. No proxy is used and no redirect followed."""

import json
from collections.abc import Sequence
from contextlib import closing
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from multiprocessing.pool import ThreadPool
from typing import Any
from urllib.parse import urlsplit

from mentored.proofs_checks.audit.breach import Breach
from mentored.proofs_checks.audit.engines import tables
from mentored.proofs_checks.audit.engines.probes import THREADS, Request
from mentored.proofs_checks.audit.engines.session import Refusal, Speculation
from mentored.proofs_checks.audit.settings import Sampling
from mentored.spec.errors import MentoredError, shown, unknown

_MOST_BYTES = 2**20
_CONNECTIONS = {"http": HTTPConnection, "https": HTTPSConnection}
_OPTIONAL = {"top_k", "stream"}  # which a strict or a small server may refuse
_UNREADABLE = (ValueError, LookupError, TypeError, AttributeError, RecursionError)


class ServerEngine:
    def __init__(self, url: str, api_key: str | None, timeout: float) -> None:
        self.takes = {"temperature", "top_p", "eos", "stop", *_OPTIONAL}
        self.lost = False
        try:
            parts = urlsplit(url)
            self._connection, self._port = _CONNECTIONS[parts.scheme], parts.port
        except (ValueError, KeyError, AttributeError):
            parts = urlsplit("")
        if not parts.hostname or parts.username or parts.query or not _is_plain(url):
            raise MentoredError(f"a server's URL is like http://127.0.0.1:8000, not {shown(url)}")
        if api_key is not None and not _is_plain(api_key):
            raise MentoredError("an API key is printable ASCII, with no spaces")
        self._url, self._host, self._timeout = url, parts.hostname, timeout
        self._base = parts.path.rstrip("/").removesuffix("/completions").removesuffix("/v1") + "/v1"
        self._headers = {"Content-Type": "application/json"}
        if api_key:
            self._headers["Authorization"] = f"Bearer {api_key}"
        self._model = ""
        self._drafted: list[int] = []  # by the server's own account, where it gives one

    def connect(self, model: str | None) -> None:
        """Fail with a message, not a finding, if this is the wrong server."""
        try:
            self._model = self._choose(model)
            self._complete(Request(tables.ids(tables.CLOSE_RING), 16, 0, Sampling()))
        except Breach as breach:
            raise MentoredError(f"cannot audit {self._url}: {breach}") from None

    def generate(self, requests: Sequence[Request]) -> Sequence[Sequence[int] | Breach]:
        with ThreadPool(min(THREADS, len(requests))) as pool:
            return pool.map(self._answer, requests, chunksize=1)

    def spelled(self, request: Request) -> dict[str, Any]:
        optional = {"top_k": request.sampling.top_k, "stop": request.stop, "stream": request.stream}
        return {
            "model": self._model,
            "prompt": tables.spelled(request.prompt),
            "max_tokens": request.length,
            "seed": request.seed,
            "temperature": request.sampling.temperature,
            "top_p": request.sampling.top_p,
            **{name: value for name, value in optional.items() if value},
        }

    def speculation(self, examples: Sequence[Request]) -> Speculation:
        if not self._drafted:
            return None, "the server's answers do not count drafted tokens"
        return any(self._drafted), f"the server counted {sum(self._drafted):,} drafted tokens"

    def _choose(self, model: str | None) -> str:
        status, body = self._exchange("GET", "/models", None)
        if status == 404:  # a server of one model need not list it
            return model or "target"
        try:
            names = [str(entry["id"]) for entry in json.loads(_success(status, body))["data"]]
        except _UNREADABLE:
            raise Breach("malformed", f"{self._base}/models gave {shown(body)}") from None
        if model is None and len(names) > 1:
            raise MentoredError(f"name the model to audit: the server has {shown(names, 300)}")
        if model is not None and names and model not in names:
            raise unknown("model", model, names)
        return model or next(iter(names), "target")

    def _answer(self, request: Request) -> Sequence[int] | Breach:
        try:
            return self._complete(request)
        except Breach as breach:
            return breach

    def _complete(self, request: Request) -> Sequence[int]:
        status, body = self._exchange("POST", "/completions", json.dumps(self.spelled(request)))
        if status in (400, 422) and request.needs & _OPTIONAL:
            self.takes -= request.needs & _OPTIONAL
            raise Refusal(f"the server refuses it with {shown(body, 200)}")
        try:
            events = _events(_success(status, body))
            choices = [event["choices"][0] for event in events if event["choices"]]
            text, reason = "".join(c["text"] for c in choices), choices[-1].get("finish_reason")
            self._drafted += _drafted(events[-1])
        except _UNREADABLE:
            raise Breach("malformed", f"its answer is no completion: {shown(body, 200)}") from None
        if set(text) - set(tables.LETTERS[: tables.EOS]):
            raise Breach("ruled-out", f"the audit's models cannot write {shown(text)}")
        if reason == "length" and len(text) + len(request.stop) < request.length:
            kind = "past-stop" if request.ending else "length"
            raise Breach(kind, f"it ran to its length of {request.length}, but wrote {text!r}")
        return tables.ids(text)

    def _exchange(self, method: str, path: str, body: str | None) -> tuple[int, str]:
        try:
            with closing(self._connection(self._host, self._port, timeout=self._timeout)) as link:
                link.request(method, self._base + path, body, self._headers)
                response = link.getresponse()
                return response.status, response.read(_MOST_BYTES).decode(errors="replace")
        except TimeoutError:
            self.lost = True
            raise Breach("hangs", f"it gave no answer within {self._timeout:g} seconds") from None
        except (OSError, HTTPException) as error:
            self.lost = True
            raise Breach("crashes", f"the connection failed ({error})") from None


def _is_plain(text: object) -> bool:
    return isinstance(text, str) and all("!" <= character <= "~" for character in text)


def _success(status: int, body: str) -> str:
    if status != 200:
        hint = ". Give its API key" if status == 401 else ""
        raise Breach("raises", f"it answered with status {status}, {shown(body, 200)}{hint}")
    return body


def _events(body: str) -> list[Any]:
    """The objects of a stream, or the one of a plain answer."""
    if body.lstrip().startswith("{"):
        return [json.loads(body)]
    lines = [line[5:].strip() for line in body.splitlines() if line.startswith("data:")]
    return [json.loads(line) for line in lines if line != "[DONE]"]


def _drafted(event: dict[str, Any]) -> list[int]:
    """llama-server's count of drafted tokens, or else OpenAI's, if there is one."""
    if "draft_n" in (timings := event.get("timings") or {}):
        return [int(timings["draft_n"])]
    details = (event.get("usage") or {}).get("completion_tokens_details") or {}
    count = sum(details.get(f"{fate}_prediction_tokens") or 0 for fate in ("accepted", "rejected"))
    return [count] if count else []
