"""What an audit of a whole engine returns."""

import json
from dataclasses import asdict, dataclass
from typing import Any

from mentored.proofs_checks.audit.results import VERSION


@dataclass(frozen=True)
class EngineFinding:
    """One kind of fault, as the first probe to show it did."""

    # law, ruled-out, not-greedy, past-stop, length, malformed, raises, hangs or crashes
    kind: str
    message: str
    probes: tuple[str, ...]
    request: dict[str, Any]  # the one that showed it, or for a law, one of those counted

    def __str__(self) -> str:
        return (
            f"{self.kind}: {self.message}\n  seen in: {', '.join(self.probes)}\n"
            f"  request: {json.dumps(self.request)}"
        )


@dataclass(frozen=True)
class EngineProbe:
    name: str
    status: str  # passed, skipped, not tried, not run, or a finding's kind
    requests: int = 0
    tokens: int = 0
    bias: float | None = None  # past the rule's band, in a token's chance; caught 99 times in 100
    reason: str | None = None  # why it was not tried


@dataclass(frozen=True)
class EngineReport:
    engine: str
    rule: str
    seed: int
    samples: int
    false_alarm_rate: float
    speculation: bool | None  # whether it was on; None if the audit cannot tell
    speculation_evidence: str
    findings: tuple[EngineFinding, ...]
    probes: tuple[EngineProbe, ...]

    @property
    def passed(self) -> bool:
        return not self.findings

    @property
    def detectable_bias(self) -> float | None:
        """The bias in a token's chance that both main probes would have caught."""
        main = [probe.bias for probe in self.probes if probe.name in ("far", "close")]
        return max(filter(None, main)) if all(main) else None

    @property
    def summary(self) -> str:
        """The verdict, its strength and its gaps."""
        if count := len(self.findings):
            lines = [f"Failed, with {count} finding{'s' * (count > 1)}."]
        else:
            lines = [f"Passed: its text keeps to {self.rule}."]
        lines[0] += (
            f" A correct engine fails at most 1 audit in {round(1 / self.false_alarm_rate):,}."
        )
        if self.passed and self.detectable_bias:
            beyond = "" if self.rule == "lossless" else ", beyond what the rule allows,"
            lines.append(
                f"A bias of {self.detectable_bias:.1%} in a token's probability{beyond} would"
                " have been caught 99 times in 100."
            )
        if self.rule == "lossless" and any(found.kind == "law" for found in self.findings):
            lines.append("It was held to the target's exact law. If it may drift, state its rule.")
        verdict = {
            True: "Speculation was on",
            False: "Speculation was OFF",
            None: "The audit cannot tell that speculation was on",
        }[self.speculation]
        lines.append(f"{verdict}: {self.speculation_evidence}.")
        lines += [f"Not tried: {p.name}, as {p.reason}." for p in self.probes if p.reason]
        return "\n".join(lines)

    def to_json(self) -> dict[str, Any]:
        """What `mentored audit --json` prints."""
        head = {"version": VERSION, "passed": self.passed, "detectable_bias": self.detectable_bias}
        return {**head, **json.loads(json.dumps(asdict(self)))}

    def __str__(self) -> str:
        return "\n\n".join([*map(str, self.findings), self.summary])
