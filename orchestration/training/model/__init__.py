"""A model's first weights, its modes, and its submodules."""
