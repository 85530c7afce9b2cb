"""Training on experience: actors make it from the data, ahead of the learner, which is the one loop."""
