"""`search.budget`: a model of the scores proposes settings, and decides which paused trials go on."""
