"""From an experiment file to a plan that is known to be sound, before any cluster starts."""
