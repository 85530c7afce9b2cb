"""What a person sees: progress while training, and results after."""
