"""What a sweep's results say about its search space and its winner."""

import warnings
from typing import Any

from orchestration.config.space import Space, within
from orchestration.console.text import value
from orchestration.records.summary import Result
from orchestration.records.trials import Trial

FEWEST_FOR_IMPORTANCE = 8
_EDGE = 0.05


def baseline_warnings(result: Result) -> list[str]:
    metric, cost = result.objective.metric, result.objective.cost
    score, guessed = result.best.metrics.get(metric) if result.best else None, result.baseline.get(metric)
    is_no_better = score is not None and guessed is not None and cost(score) >= cost(guessed)
    return [f"On {metric}, the winner is no better than a constant guess."] if is_no_better else []


def edge_warnings(space: Space, params: dict[str, Any]) -> list[str]:
    found = []
    for key, chosen in params.items():
        values = space[key]
        numbers = [number for number in values.extremes if type(number) in (int, float)]
        if key == "seed" or len(numbers) < len(values.extremes) or len(values.values or "any") < 3:
            continue
        low, high = min(numbers), max(numbers)
        share = (chosen - low) / (high - low) if values.choice else values.place(chosen)
        is_low, is_high = (chosen == low, chosen == high) if values.choice else (share <= _EDGE, share >= 1 - _EDGE)
        if 0 <= share <= 1 and ((is_low and low != 0) or is_high):  # nothing lies below a rate of 0
            side = "lower" if is_low else "upper"
            found.append(
                f"The best {key}, {value(chosen)}, is at the {side} edge of its range, {value(low)} to {value(high)}. "
                "A better value may lie beyond it."
            )
    return found


def importances(space: Space, ranked: list[Trial]) -> dict[str, float]:
    """Optuna's PED-ANOVA: how sharply each setting tells the best trials from the rest."""
    varied = {key: values for key, values in space.items() if len({repr(t.best_params.get(key)) for t in ranked}) > 1}
    if len(ranked) < FEWEST_FOR_IMPORTANCE or len(varied) < 2 or ranked[0].cost == ranked[-1].cost:
        return {}
    import optuna  # slow to import

    kinds = optuna.distributions
    distributions: dict[str, Any] = {
        key: kinds.CategoricalDistribution(range(len(values.choice)))
        if values.choice
        else (kinds.IntDistribution if values.is_whole else kinds.FloatDistribution)(*values.bounds, log=values.is_log)
        for key, values in varied.items()
    }
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    study = optuna.create_study()
    for trial in ranked:
        chosen_values = within(varied, {key: one for key, one in trial.best_params.items() if key in varied})
        params = {
            key: listed.index(chosen_values[key]) if (listed := varied[key].choice) else chosen_values[key]
            for key in chosen_values
        }
        used = {key: distributions[key] for key in params}
        study.add_trial(optuna.trial.create_trial(params=params, distributions=used, value=trial.cost))
    with warnings.catch_warnings(action="ignore"):
        evaluator = optuna.importance.PedAnovaImportanceEvaluator(target_quantile=max(0.1, 3 / len(ranked)))
        return optuna.importance.get_param_importances(study, evaluator=evaluator)
