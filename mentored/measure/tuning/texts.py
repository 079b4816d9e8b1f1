"""The texts that settings are compared on: what the target writes, and the user's answers."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

from mentored.files.prompts import PromptRow
from mentored.gpu_impl.engine import Engine, Request, Settings
from mentored.measure.tuning.stored import StoredLogprobs
from mentored.spec.errors import MentoredError


@dataclass(frozen=True)
class Text:
    row: PromptRow
    prompt: list[int]
    tokens: list[int]
    room: int  # the most tokens that it could have had
    is_answer: bool
    stored: list[StoredLogprobs] = field(default_factory=list)  # by chunk, from its first reading


class Writer(NamedTuple):
    engine: Engine
    settings: Settings
    context: int  # the shortest of the models'
    skip: Callable[[str], object]  # is told why a row cannot be used

    def batches(self, rows: Iterable[PromptRow], size: int) -> Iterator[list[Text]]:
        usable = ((row, request) for row in rows if (request := self._request(row)))
        while batch := list(islice(usable, size)):
            self.engine.complete([request for _, request in batch], size)
            yield [text for row, request in batch for text in self._texts(row, request)]

    def _request(self, row: PromptRow) -> Request | None:
        try:
            request = self.engine.prepare(row.prompt, self.settings, row.index)
            if request.sequence.prompt_length >= self.context:
                raise MentoredError(f"it fills the draft's context of {self.context:,} tokens")
        except MentoredError as error:
            self.skip(row.error or f"line {row.line}: {error}")
            return None
        return request

    def _texts(self, row: PromptRow, request: Request) -> Iterator[Text]:
        sequence = request.sequence
        start, stop = sequence.prompt_length, min(sequence.limit, self.context)
        prompt, room = sequence.ids[:start], stop - start
        yield Text(row, prompt, sequence.ids[start:stop], room, is_answer=False)
        if row.answer is not None and (answer := self._encoded(str(row.prompt), row.answer)):
            yield Text(row, prompt, answer[:room], room, is_answer=True)

    def _encoded(self, prompt: str, answer: str) -> list[int]:
        tokenizer = self.engine.tokenizer
        templated = tokenizer.chat_template and not self.settings.raw
        if not (templated or prompt[-1].isspace() or answer[:1].isspace()):
            answer = " " + answer
        ids = tokenizer(answer, add_special_tokens=False, verbose=False)["input_ids"]
        return [token for token in ids if token < self.engine.target.vocabulary]
