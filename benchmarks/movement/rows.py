"""What a section is asked for, and the rows that it gives."""

import dataclasses
import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tqdm import tqdm

from benchmarks.timing import Rival, race

from .cases import Case

PEERS = ("onednn", "jnp", "torch")
NOTABLE_LEAD = 1.1
ROUNDS, RERUN_ROUNDS = 5, 11

# "seconds" has each rival's time, and "ours" lists the rivals that are jax_blocked. The summary
# has a line for each "group".
Row = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Options:
    pattern: str
    peers: Sequence[str]
    full: bool

    def wants(self, name: str) -> bool:
        return bool(re.search(self.pattern, name))

    def select(self, table: Callable[[bool], list[Case]]) -> list[Case]:
        """A filter searches every case, and not just the default's."""
        return [case for case in table(self.full or bool(self.pattern)) if self.wants(case.name)]


def progress(cases: Sequence[Case], title: str) -> Any:
    return tqdm(cases, desc=title, unit="case", disable=not cases)


def best_peer(seconds: Mapping[str, float]) -> float | None:
    return min((seconds[name] for name in PEERS if name in seconds), default=None)


def measure(
    name: str,
    ours: Mapping[str, Rival],
    others: Mapping[str, Rival],
    limit: float = 2,
    rounds: int = ROUNDS,
    **facts: Any,
) -> Row:
    """Races the rivals, and again for longer if we trail a peer or take over `limit` copies.

    The rerun counts, whichever way it goes.
    """
    rivals = {**ours, **others}
    seconds = race(rivals, rounds)
    bar = min(
        limit * seconds.get("copy", math.inf), NOTABLE_LEAD * (best_peer(seconds) or math.inf)
    )
    if rerun := any(seconds[key] > bar for key in ours):
        seconds = race(rivals, rounds * RERUN_ROUNDS // ROUNDS)
    used = {key: rival.form for key, rival in others.items() if key in ("jnp", "copy")}
    row = {"name": name, **facts, "ours": list(ours), "seconds": seconds}
    return {**row, "forms": used, "rerun": rerun}
