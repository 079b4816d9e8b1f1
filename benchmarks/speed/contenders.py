"""Who takes part, and the command that serves each."""

import argparse
import json
import os
import shlex
import sys
from collections.abc import Sequence
from itertools import cycle, islice
from pathlib import Path
from typing import Any, NamedTuple

from transformers import AutoTokenizer

from mentored.cli.decoding import DEFAULT_DRAFT, DEFAULT_TARGET
from mentored.gpu_impl.models.calibration import TEXT

ROOT = Path(__file__).resolve().parents[2]
PROMPTS = (ROOT / "benchmarks/tune_prompts.txt").read_text("utf-8").splitlines()[:16]
LIMITS = 0, 0.001, 0.005, 0.02, 0.075
FORMATS = "int8", "int6", "int5", "int4"
YARDSTICK, DEFAULT, EARLIER = "--max-kl 0.02", "the default", "an earlier release"
LLAMA, IK = "llama.cpp", "ik_llama.cpp"
GGUF_TYPES = {
    LLAMA: ("Q8_0", "Q6_K", "Q5_K_M", "Q4_K_M", "IQ4_XS", "Q4_0"),
    IK: ("Q8_0", "Q6_K", "Q5_K_M", "IQ4_KS", "IQ4_XS", "Q4_0"),
}
FASTEST_TYPE = "Q4_0"
LARGER_MODEL = "HuggingFaceTB/SmolLM3-3B"

_BATCH = 2048  # the peers' default
# Both read the weights into memory, so that none is paged out between turns.
_FLAGS = {LLAMA: "-lm none --cache-ram 0", IK: "-rtr --cache-ram 0"}
# At temperature 1, llama.cpp accepts its sampled drafts more often than its greedy ones.
_DRAFTING = {
    LLAMA: "--spec-type draft-simple --spec-draft-sampling probabilistic",
    IK: "--spec-type draft:n_max=3,p_min=0",
}
# Their own n-grams, of 12 tokens, never match in a short answer.
_LOOKUP = {
    LLAMA: "--spec-type ngram-simple --spec-ngram-simple-size-n 2 --spec-ngram-simple-size-m 3",
    IK: "--spec-type ngram-simple:n_max=3,ngram_size_n=2,ngram_size_m=3",
}


class Contender(NamedTuple):
    name: str
    family: str
    command: tuple[str, ...]  # but for its port. Contenders with the same command share a server
    checkout: Path
    drafts: bool
    fields: dict[str, Any]  # of its requests


def ours(name: str, flags: str = "", checkout: Path = ROOT, **fields: Any) -> Contender:
    command = sys.executable, "-m", "mentored", "serve", "--device", "cpu", *shlex.split(flags)
    return Contender(name, "mentored", command, checkout, "--method plain" not in flags, fields)


def within(limit: float) -> Contender:
    if limit == 0:
        return ours("--max-kl 0", rule="lossless")  # the same, on the default's server
    return ours(f"--max-kl {limit}", f"--max-kl {limit}")


def peer_name(family: str, kind: str, drafts: bool, flash: bool) -> str:
    return f"{family} {kind}" + ", with a draft" * drafts + ", -fa off" * (not flash)


def flashes(family: str, drafts: bool) -> bool:
    """Whether a peer's types race with flash attention, which slows ik_llama.cpp's plain steps."""
    return drafts or family != IK


class Peer(NamedTuple):
    family: str
    checkout: Path  # built in build/
    folder: Path  # of the GGUF files

    def file(self, kind: str, model: str = DEFAULT_TARGET) -> Path:
        return self.folder / f"{model.partition('/')[2].removesuffix('-Instruct')}-{kind}.gguf"

    def serving(
        self,
        kind: str = FASTEST_TYPE,
        drafts: bool = False,
        context: int = 256,
        clients: int = 1,
        model: str = DEFAULT_TARGET,
        flash: bool = True,
    ) -> Contender:
        if drafts and self.family == IK:
            clients = 1  # it drafts with one slot only, so the others wait
        flags = f"-t {os.cpu_count()} -c {context * clients} -np {clients} {_FLAGS[self.family]}"
        if drafts and self.family == IK and context > _BATCH:
            flags += f" -b {context}"  # its draft takes a prompt in one batch, or crashes
        command = [self.checkout / "build/bin/llama-server", "-m", self.file(kind, model)]
        command += shlex.split(f"{flags} -fa {'on' if flash else 'off'}")
        if drafts and model == DEFAULT_TARGET:
            command += ["-md", self.file("Q8_0", DEFAULT_DRAFT), *_DRAFTING[self.family].split()]
        elif drafts:
            command += _LOOKUP[self.family].split()
        name = peer_name(self.family, kind, drafts, flash)
        # Left on, its other samplers sort the whole vocabulary for nothing.
        fields = {"samplers": ["temperature"]}
        return Contender(name, self.family, tuple(map(str, command)), self.checkout, drafts, fields)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("results", type=Path, help="JSON Lines, which are appended to")
    parser.add_argument("--gguf", type=Path, default=Path("gguf"), help="the peers' files")
    for flag, family in ("llama", LLAMA), ("ik", IK):
        about = f"a checkout of {family}, built in build/, to race"
        parser.add_argument(f"--{flag}", type=Path, help=about)


def peers(args: argparse.Namespace) -> list[Peer]:
    given = (LLAMA, args.llama), (IK, args.ik)
    return [Peer(family, path.resolve(), args.gguf.resolve()) for family, path in given if path]


def history(tokens: int) -> list[dict[str, str]]:
    """Earlier turns of a chat, with so many tokens of notes that no question asks about."""
    tokenizer = AutoTokenizer.from_pretrained(DEFAULT_TARGET)
    passages = json.loads(TEXT.read_bytes())["held_out"]
    ids = tokenizer.encode("".join(passage["answer"] + "\n\n" for passage in passages))
    notes = str(tokenizer.decode(list(islice(cycle(ids), tokens))))
    return [{"role": "user", "content": notes}, {"role": "assistant", "content": "Noted."}]


def tokenized(
    questions: list[str], model: str = DEFAULT_TARGET, earlier: Sequence[dict[str, str]] = ()
) -> list[list[int]]:
    tokenizer = AutoTokenizer.from_pretrained(model)
    chats = [[*earlier, {"role": "user", "content": question}] for question in questions]
    return list(tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"])
