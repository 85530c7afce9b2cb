"""The boundary around a trial: what a runner is given, and the session that it reports to. No torch, no Ray."""
