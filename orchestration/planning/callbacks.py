"""Makes the Tune callbacks that the file lists. They change no result, so their code doesn't choose the folder."""

import importlib
import sys
from typing import Any

from orchestration.config.document import Document
from orchestration.config.experiment import Experiment
from orchestration.config.source import Source, module_name, resolve
from orchestration.config.values import names_code
from orchestration.errors import SettingError, describe


def make_callbacks(document: Document, experiment: Experiment, trainables_code: Source) -> list[Any]:
    if not experiment.callbacks:
        return []
    from ray.tune import Callback

    callbacks = []
    for index, chosen in enumerate(experiment.callbacks):
        key, code = f"callbacks.{index}", Source()
        if not names_code(chosen.name):
            examples = "my_file.py:MyCallback or ray.tune.logger.TBXLoggerCallback"
            raise SettingError(key, f"should name a class, such as {examples}, but is '{chosen.name}'.")
        if isinstance(given := document.objects.get(chosen.name.removeprefix("__main__:")), Callback):
            callbacks.append(given)
            continue
        reference = code.add_reference(key, chosen.name, document.origin(key).folder)
        for name in code.files.keys() - trainables_code.files.keys():  # it may have been edited since its import
            sys.modules.pop(module_name(name), None)
        sys.path[:0] = [folder for folder in code.folders if code.files and folder not in sys.path]
        importlib.invalidate_caches()
        factory = given or resolve(key, reference)
        if not (isinstance(factory, type) and issubclass(factory, Callback)):
            raise SettingError(key, f"{chosen.name} should be a subclass of ray.tune.Callback.")
        try:
            callbacks.append(factory(**chosen.arguments))
        except Exception as error:
            raise SettingError(key, f"{factory.__name__} can't be made: {describe(error)}") from None
    return callbacks
