"""For the hundreds of processes that the tests start: a quarter of an import's time goes on looking for garbage."""

import gc

gc.set_threshold(50_000)
