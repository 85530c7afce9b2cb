"""Other tools' searches on replayed curves. None of them pauses trials, so one long search serves every budget."""

import datetime
import math

import numpy as np


class Random:
    def __init__(self, task, seed):
        self.task, self.generator = task, np.random.default_rng(seed)
        self.first_rung = math.ceil(task.length / 10)

    def ask(self, number):
        return [
            self.generator.choice(values["choice"]) if "choice" in values else self.generator.random()
            for values in self.task.space.values()
        ]

    def goes_on(self, number, validation, score):
        return True

    def tell(self, number, state, best):
        """`state` is finished, pruned or diverged."""


class Optuna(Random):
    def __init__(self, task, seed, sampler, pruner):
        import optuna

        optuna.logging.set_verbosity(optuna.logging.ERROR)
        super().__init__(task, seed)
        self.states = optuna.trial.TrialState
        self.study, self.trials = optuna.create_study(sampler=sampler, pruner=pruner), {}
        self.prunes = isinstance(pruner, optuna.pruners.MedianPruner)
        self.worst = max(task.scores)

    def ask(self, number):
        self.trials[number] = trial = self.study.ask()
        # A grid's values are in order, which an integer lets the samplers use.
        return [
            listed[trial.suggest_int(name, 0, len(listed) - 1)]
            if (listed := values.get("choice"))
            else trial.suggest_float(name, 0, 1)
            for name, values in self.task.space.items()
        ]

    def goes_on(self, number, validation, score):
        if self.prunes:
            self.trials[number].report(score, validation)
        return not (self.prunes and self.trials[number].should_prune())

    def tell(self, number, state, best):
        if state == "pruned":
            self.study.tell(self.trials[number], state=self.states.PRUNED)
        else:
            self.study.tell(self.trials[number], min(best, self.worst))


def tpe_with_median_pruner(task, seed):
    import optuna

    sampler = optuna.samplers.TPESampler(seed=seed, constant_liar=True)
    return Optuna(task, seed, sampler, optuna.pruners.MedianPruner())


def gp_sampler(task, seed):
    import optuna
    import torch

    torch.set_num_threads(1)
    return Optuna(task, seed, optuna.samplers.GPSampler(seed=seed), optuna.pruners.NopPruner())


class TuneAsha(Random):
    def __init__(self, task, seed):
        from ray.tune.schedulers import ASHAScheduler

        super().__init__(task, seed)
        self.scheduler = ASHAScheduler("time", "score", "min", 10**4, self.first_rung, 3)
        self.trials = {}

    def ask(self, number):
        self.trials[number] = type("Trial", (), {"trial_id": number})
        self.scheduler.on_trial_add(None, self.trials[number])
        return super().ask(number)

    def goes_on(self, number, validation, score):
        return self.scheduler.on_trial_result(None, self.trials[number], {"time": validation, "score": score}) != "STOP"


class SyneTuneBohb(Random):
    def __init__(self, task, seed):
        from syne_tune import config_space
        from syne_tune.optimizer.baselines import BOHB

        super().__init__(task, seed)
        space = {
            name: config_space.randint(0, len(values["choice"]) - 1)
            if "choice" in values
            else config_space.uniform(0, 1)
            for name, values in task.space.items()
        }
        self.scheduler = BOHB(space, "score", "time", 10**4, random_seed=seed, grace_period=self.first_rung)
        self.trials = {}

    def ask(self, number):
        from syne_tune.backend.trial_status import Trial

        config = self.scheduler.suggest().config
        self.trials[number] = Trial(number, config, datetime.datetime.now())
        self.scheduler.on_trial_add(self.trials[number])
        return [
            values["choice"][config[name]] if "choice" in values else config[name]
            for name, values in self.task.space.items()
        ]

    def goes_on(self, number, validation, score):
        return self.scheduler.on_trial_result(self.trials[number], {"time": validation, "score": score}) != "STOP"


PEERS = {
    "random": Random,
    "tpe-median": tpe_with_median_pruner,
    "gp-sampler": gp_sampler,
    "asha": TuneAsha,
    "bohb": SyneTuneBohb,
}


def replay_peer(name, task, seed, workers, budget):
    """Each validation's seen and true score, in the order of training. The workers take turns."""
    peer, noise = PEERS[name](task, seed), np.random.default_rng(seed)
    history, running, count = [], [None] * workers, 0
    while len(history) < budget * task.length:
        worker = len(history) % workers
        if running[worker] is None:
            running[worker], count = (count, *task.curves(np.array(peer.ask(count)), noise), 0), count + 1
        number, seen, true, done = running[worker]
        history.append((seen[done], true[done]))
        running[worker] = number, seen, true, done + 1
        if not math.isfinite(seen[done]):
            state = "diverged"
        elif not peer.goes_on(number, done + 1, float(seen[done])):
            state = "pruned"
        elif done + 1 == len(seen):
            state = "finished"
        else:
            continue
        peer.tell(number, state, float(min(filter(math.isfinite, seen[: done + 1]), default=math.inf)))
        running[worker] = None
    return history
