"""Rules compared at equal drift."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from mentored.measure.tuning.budgets import family

EQUAL_KLS = (0.01, 0.03, 0.1)

Row = dict[str, Any]


def curves(rows: Sequence[Row], rivals: Sequence[Row]) -> dict[str, list[tuple[float, float]]]:
    """Each family's (mean KL, acceptance per position). Our own all start at `lossless`."""
    points: dict[str, list[tuple[float, float]]] = defaultdict(list)
    start = rows[0]["kl"], rows[0]["overlap"]
    for row in rows[1:]:
        name = family(row["rule"])
        points[name] = [*(points[name] or [start]), (row["kl"], row["overlap"])]
    for row in rivals:
        points[row["family"]].append((row["kl"], row["overlap"]))
    return {name: sorted(p for p in curve if None not in p) for name, curve in points.items()}


def at_equal_kl(rows: Sequence[Row], rivals: Sequence[Row]) -> list[Row]:
    """Each family's acceptance at `EQUAL_KLS`, or None where its budgets do not span one."""
    table = []
    for name, curve in curves(rows, rivals).items():
        drifts, overlaps = np.array(curve).reshape(-1, 2).T
        # Acceptance grows about as the square root of the KL.
        found = np.interp(np.sqrt(EQUAL_KLS), np.sqrt(drifts), overlaps, np.nan, np.nan)
        known = [None if np.isnan(value) else value for value in found.tolist()]
        table.append({"family": name, "kl": EQUAL_KLS, "overlap": known})
    return table
