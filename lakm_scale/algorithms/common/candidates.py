"""The costs of the candidate solutions that a fit compared, for its report."""

from typing import Any, NamedTuple


class CandidateCost(NamedTuple):
    """The cost of one set of centers."""

    name: str
    cost: float
    is_estimate: bool  # whether it was measured on a sample
    alpha: float | None = None

    def to_json(self) -> dict[str, Any]:
        """Return the entry of `report["candidates"]`. Its keys are public, whatever the fields are named."""
        return {"name": self.name, "cost": self.cost, "is_estimate": self.is_estimate, "alpha": self.alpha}


class CandidateRecorder:
    """An append-only log of `CandidateCost`. Record from the fit's own thread, so that the order is reproducible."""

    def __init__(self) -> None:
        self._candidates: list[CandidateCost] = []

    def record(self, name: str, cost: float, *, is_estimate: bool, alpha: float | None = None) -> None:
        self._candidates.append(CandidateCost(name, cost, is_estimate, alpha))

    def get_candidates(self, cost_scale: float = 1.0) -> tuple[CandidateCost, ...]:
        """Return the candidates in order of recording, with each cost multiplied by `cost_scale`."""
        return tuple(candidate._replace(cost=cost_scale * candidate.cost) for candidate in self._candidates)
