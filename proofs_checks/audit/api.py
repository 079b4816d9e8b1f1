"""The audit's public functions."""

from collections.abc import Callable, Collection, Iterable, Set
from typing import TYPE_CHECKING, Any

from mentored.proofs_checks.audit.loading import Function, load, name_of, split_name
from mentored.proofs_checks.audit.results import Report
from mentored.proofs_checks.audit.settings import (
    ADAPTERS,
    DEFAULT_SAMPLES,
    DEFAULT_TIMEOUT,
    VERIFICATIONS,
    Settings,
)
from mentored.spec.errors import MentoredError, shown, unknown
from mentored.spec.numbers import real_number, whole_number
from mentored.spec.rules import Rule, parse_rule

if TYPE_CHECKING:
    from mentored.proofs_checks.audit.adapters import Verifier


def audit_verifier(
    verifier: Function | str,
    rule: str | None = None,
    *,
    adapter: str = "plain",
    verification: str | None = None,
    seed: int = 0,
    samples: int = DEFAULT_SAMPLES,
    device: str = "cpu",
    timeout: float = DEFAULT_TIMEOUT,
    skip: Collection[str] = (),
    progress: Callable[[list[Any]], Iterable[Any]] = iter,
) -> Report:
    """Test that `verifier` follows `rule`. With no rule, measure its drift instead.

    A verifier named as "MODULE:FUNCTION" or "FILE.py:FUNCTION" runs in a process of its own, so
    that even a crash is a finding. A function runs on a thread of this one.
    Unless `verification` says which, token and block verification are both correct.
    `samples` is the rows of a main probe, `timeout` the seconds allowed for one call, `skip` the
    probes to leave out, and `progress` a wrapper such as `tqdm`.
    """
    from mentored.proofs_checks.audit.session import Session
    from mentored.proofs_checks.audit.subject import in_its_own_process, in_this_process

    _check_verifier(verifier)
    if not callable(progress):
        raise MentoredError(f"progress must be a function such as tqdm, not {shown(progress)}")
    settings = Settings(
        name=verifier if isinstance(verifier, str) else name_of(verifier),
        rule=_rule(rule),
        adapter=_choice(adapter, "adapter", ADAPTERS),
        verifications=_verifications(verification, adapter),
        seed=whole_number(seed, "seed"),
        samples=whole_number(samples, "samples", 100, 10**8),
        device=str(device),
        timeout=real_number(timeout, "timeout", 0.1, 10**6),
        skip=_names(skip),
    )
    session = Session(settings)
    label = settings.name or getattr(verifier, "__name__", type(verifier).__name__)
    with (
        in_its_own_process(settings)
        if isinstance(verifier, str)
        else in_this_process(verifier, settings)
    ) as subject:
        return session.run(subject, label, progress)


def assert_verifier(verifier: Function | str, rule: str = "lossless", **options: Any) -> Report:
    """Fail a test, with the findings, unless `audit_verifier` passes with these arguments."""
    __tracebackhide__ = True  # pytest then points at the caller
    known = audit_verifier.__kwdefaults__ or {}
    for name in sorted(options.keys() - known.keys()):
        raise unknown("option", name, known)
    report = audit_verifier(verifier, str(parse_rule(rule)), **options)
    if not report.passed:
        raise AssertionError(f"{report.verifier} does not follow {report.rule}\n\n{report}")
    return report


def adapt(
    verifier: Function | str, rule: str | None = None, *, adapter: str = "plain"
) -> "Verifier":
    """The verifier as an audit calls it: f(draft_tokens, draft_probs, target_probs).

    That returns (accepted, next_token) on the CPU, and raises `AssertionError` if the verifier's
    answer is malformed or it alters its inputs.
    """
    from mentored.proofs_checks.audit.adapters import adapted

    _check_verifier(verifier)
    parsed, adapter = _rule(rule), _choice(adapter, "adapter", ADAPTERS)
    return adapted(load(verifier) if isinstance(verifier, str) else verifier, adapter, parsed)


def _check_verifier(verifier: object) -> None:
    if isinstance(verifier, str):
        split_name(verifier)
    elif not callable(verifier):
        raise MentoredError(f"a verifier is a function or its name, not {shown(verifier)}")


def _rule(rule: object) -> Rule | None:
    parsed = None if rule is None else parse_rule(rule)
    if parsed and parsed.name == "diversed":
        raise MentoredError("diversed needs a model's hidden states. Audit ensemble=w instead")
    return parsed


def _verifications(verification: object, adapter: str) -> tuple[str, ...]:
    if verification is not None:
        return (_choice(verification, "verification", VERIFICATIONS),)
    return ("target-only",) if adapter == "sglang" else ("token", "block")


def _choice(value: object, kind: str, known: tuple[str, ...]) -> str:
    if not isinstance(value, str) or value not in known:
        raise unknown(kind, value, known)
    return value


def _names(skip: object) -> frozenset[str]:
    names = [skip] if isinstance(skip, str) else skip
    if not isinstance(names, list | tuple | Set) or not all(isinstance(n, str) for n in names):
        raise MentoredError(f"skip must list the names of probes, not {shown(skip)}")
    return frozenset(names)
