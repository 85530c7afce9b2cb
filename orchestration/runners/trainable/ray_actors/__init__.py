"""The Ray actors that work beside a learner: actors, an inference server and an evaluator."""
