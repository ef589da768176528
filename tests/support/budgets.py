"""Run fits under other search limits than the default ones."""

import copy

from lakm_scale.algorithms import registry


def override_budget(monkeypatch, section, **changes):
    """Replace the fields `changes` of one `section` of every registered method's `SearchBudget`."""
    for key, method in list(registry._methods.items()):
        limits = copy.replace(getattr(method.budget, section), **changes)
        budget = copy.replace(method.budget, **{section: limits})
        monkeypatch.setitem(registry._methods, key, copy.replace(method, budget=budget))
