"""One file per topic, each with a `TOPIC`."""

import pkgutil
from collections.abc import Sequence
from fnmatch import fnmatchcase
from importlib import import_module

from mentored.proofs_checks.claim import Claim, Topic
from mentored.spec.errors import unknown


def topics() -> list[Topic]:
    """Every topic, in the report's order."""
    names = [found.name for found in pkgutil.iter_modules(__path__)]
    modules = [import_module(f"{__name__}.{name}") for name in names if name != "helpers"]
    return sorted((module.TOPIC for module in modules), key=lambda topic: topic.order)


def select(patterns: Sequence[str] = ()) -> list[Claim]:
    """The claims named by ids, groups (`clamp`) or wildcards; all of them by default."""
    claims = [claim for topic in topics() for claim in topic.claims]
    chosen: set[str] = set()
    for pattern in patterns or ["*"]:
        wanted = pattern.strip().lower()
        found = {
            claim.id
            for claim in claims
            if fnmatchcase(claim.id, wanted) or claim.id.startswith(f"{wanted}.")
        }
        if not found:
            groups = dict.fromkeys(claim.id.partition(".")[0] for claim in claims)
            raise unknown("claim", pattern, [c.id for c in claims] if "." in wanted else groups)
        chosen |= found
    return [claim for claim in claims if claim.id in chosen]
