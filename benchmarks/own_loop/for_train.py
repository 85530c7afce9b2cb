import ray.train
from train import train


def train_loop(config):
    for metrics in train(config["lr"]):
        ray.train.report(metrics)
