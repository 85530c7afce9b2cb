"""Which trials to run, together with which others, and when to stop them."""
