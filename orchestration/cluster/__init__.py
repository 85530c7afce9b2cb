"""Starting or joining Ray, the pool of warm TorchTrainer workers, and the Tune driver."""
