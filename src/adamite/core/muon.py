"""Lets a group of a Muon optimizer take AdamW."""

from typing import Any

from adamite.core.mixin import OptimizerMixin


class MuonAndAdamW(OptimizerMixin):
    def _with_own_rule(self, given: dict[str, Any]) -> dict[str, Any]:
        if not given.get("use_muon", True):
            given = {"update_rule": "AdamW", "weight_decay": self.defaults["weight_decay"]} | given
        return super()._with_own_rule(given)
