"""A Gaussian process over settings and training time.

scikit-learn's and Optuna's take one kernel over all inputs. Learning curves need one part that all trials share and
another that is each trial's own, and the settings have to be refitted within milliseconds.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy.linalg import cho_solve, solve_triangular
from scipy.optimize import minimize
from scipy.spatial.distance import cdist

_NOISE = 0.01
# The medians and spreads of log-normal priors: the variances of the shared and the own part, and their time scales.
_OTHER_MEDIANS, _OTHER_SPREADS = (1.0, 0.05, 4.0, 2.0), (0.7, 1.0, 0.8, 0.8)
_LENGTH_SCALE = 0.3  # of one feature, times the root of their number


class Points(NamedTuple):
    features: np.ndarray  # a row for each point
    times: np.ndarray  # log10 of the share of a whole run, so 0 at its end
    trials: np.ndarray  # points of one trial have one number
    trends: np.ndarray  # a row for each point; the scores may rise or fall in a straight line with each column

    def take(self, rows: np.ndarray) -> Points:
        return Points(*(part[rows] for part in self))

    def followed_by(self, others: Points) -> Points:
        return Points(*map(np.concatenate, zip(self, others, strict=True)))


class GaussianProcess:
    def __init__(self, points: Points, scores: np.ndarray, log_settings: np.ndarray) -> None:
        self.points, self.scores, self.log_settings = points, scores, log_settings
        self.factor = np.linalg.cholesky(sum(_kernels(log_settings, points, points)[:3]) + _NOISE * np.eye(len(scores)))
        self.weights = cho_solve((self.factor, True), scores, check_finite=False)

    def predict(self, points: Points) -> tuple[np.ndarray, np.ndarray]:
        """The means and the standard deviations."""
        covariances = sum(_kernels(self.log_settings, self.points, points)[:3])
        explained = solve_triangular(self.factor, covariances, lower=True, check_finite=False)
        shared, own = np.exp(self.log_settings[-4:-2])
        prior = shared + own * (points.trials >= 0) + np.square(points.trends).sum(1)
        return self.weights @ covariances, np.sqrt(np.maximum(prior - np.square(explained).sum(0), 1e-6))

    def expecting(self, points: Points) -> GaussianProcess:
        """As if these points had scored what it predicts, so that it is less curious about their surroundings."""
        scores = np.concatenate([self.scores, self.predict(points)[0]])
        return GaussianProcess(self.points.followed_by(points), scores, self.log_settings)


def usual_settings(features: int) -> np.ndarray:
    """The logarithms of a length scale for each feature, and of the four other settings of the kernel."""
    return np.log([_LENGTH_SCALE * math.sqrt(features)] * features + list(_OTHER_MEDIANS))


def fit_settings(points: Points, scores: np.ndarray, start: np.ndarray) -> np.ndarray:
    """A few steps towards the most probable settings. The next fit goes on from there."""
    count, features = points.features.shape
    usual, spreads = usual_settings(features), np.array([1.0] * features + list(_OTHER_SPREADS))
    squares = np.square(points.features[:, None] - points.features).reshape(-1, features)

    def loss_and_gradient(log_settings: np.ndarray) -> tuple[float, np.ndarray]:
        shared, own, trend, slope, gaps = _kernels(log_settings, points, points)
        factor = np.linalg.cholesky(shared + own + trend + _NOISE * np.eye(count))
        inverse = cho_solve((factor, True), np.eye(count), check_finite=False)
        weights, settings = inverse @ scores, np.exp(log_settings)
        residual = inverse - np.outer(weights, weights)
        gradient = [
            *((residual * slope).ravel() @ squares / np.square(settings[:features])),
            np.vdot(residual, shared),
            np.vdot(residual, own),
            np.vdot(residual, shared * gaps) / settings[-2],
            np.vdot(residual, own * gaps) / settings[-1],
        ]
        surprise = (log_settings - usual) / spreads
        loss = (scores @ weights + surprise @ surprise) / 2 + np.log(factor.diagonal()).sum()
        return loss, np.array(gradient) / 2 + surprise / spreads

    bounds, limits = np.column_stack([usual - 4, usual + 4]), {"maxfun": 12, "maxiter": 8}
    return np.asarray(minimize(loss_and_gradient, start, jac=True, method="L-BFGS-B", bounds=bounds, options=limits).x)


def _kernels(log_settings: np.ndarray, first: Points, second: Points) -> list[np.ndarray]:
    """The shared part (Matérn 5/2), each trial's own part and the trends; then two terms for the gradient."""
    *scales, shared, own, shared_time, own_time = np.exp(log_settings)
    distances = cdist(first.features / scales, second.features / scales) * math.sqrt(5)
    gaps = np.abs(first.times[:, None] - second.times)
    decay = shared * np.exp(-distances - gaps / shared_time)
    rows, columns = np.nonzero((first.trials[:, None] == second.trials) & (second.trials >= 0))
    same_trial = np.zeros_like(gaps)
    same_trial[rows, columns] = own * np.exp(-gaps[rows, columns] / own_time)
    linear = decay * (1 + distances)
    return [linear + decay * np.square(distances) / 3, same_trial, first.trends @ second.trends.T, linear * 5 / 3, gaps]
