"""What several workloads use: column encoding, targets, metrics, and moving pretrained weights by name."""
