"""A Tune trial. It carries one cohort, which trains on a warm worker group, and passes its reports to Tune."""

import pickle
from typing import Any

import ray
from ray import tune


class Relay(tune.Trainable):
    def setup(self, config: dict[str, Any]) -> None:
        self.exchange = ray.get_actor(config["exchange"])
        self.reset_config(config)

    def reset_config(self, config: dict[str, Any]) -> bool:
        self.number, self.received = config["assignment"], 0
        return True

    def step(self) -> dict[str, Any]:
        delivery: Any = ray.get(self.exchange.reports.remote(self.number, self.received))
        before, reports, _ = delivery
        self.received = before + len(reports)
        # As bytes, since Tune would copy and flatten every nested value.
        return {"delivery": pickle.dumps(delivery)}
