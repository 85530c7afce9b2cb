"""The `orchestrate` command: parse, call, print."""
