"""Import one module as soon as another has been imported."""

import importlib
import sys
from collections.abc import Sequence
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType


def import_after(trigger: str, follower: str) -> None:
    """Import `follower` now if `trigger` is already there, or else right after it, whoever imports it."""
    if trigger in sys.modules:
        importlib.import_module(follower)
    else:
        sys.meta_path.insert(0, _Watcher(trigger, follower))


class _Watcher(MetaPathFinder):
    def __init__(self, trigger: str, follower: str) -> None:
        self.trigger, self.follower = trigger, follower

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target) if name == self.trigger else None
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_follow(module: ModuleType) -> None:
                execute(module)
                importlib.import_module(self.follower)

            spec.loader.exec_module = execute_and_follow  # type: ignore[method-assign]
        return spec
