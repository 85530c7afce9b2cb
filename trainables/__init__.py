"""Shipped workloads, built on the public contract alone."""
