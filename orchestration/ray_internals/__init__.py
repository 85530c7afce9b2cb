"""Every use of a private Ray name. tests/ray_internals checks them against the installed Ray."""
