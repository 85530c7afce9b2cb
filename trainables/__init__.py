"""The workloads that come with orchestration."""

from orchestration import torchscript

torchscript.restore_class_decorators()
