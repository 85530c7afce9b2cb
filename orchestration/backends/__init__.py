"""Where trials run: in this process, or on Ray. A backend knows a runner only through `orchestration.trial`."""
