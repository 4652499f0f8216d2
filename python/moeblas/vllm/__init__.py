"""The plug-in behind `vllm serve MODEL --quantization moeblas`. vLLM finds it by its entry point."""

from __future__ import annotations

import functools
import re
from typing import Any

__all__ = ["register"]

_OLDEST, _NEWEST = (0, 32), (0, 36)


def register() -> None:
    """Teaches vLLM the name "moeblas". Nothing else is imported or changed until an engine is given that name."""
    from vllm.engine.arg_utils import EngineArgs

    create = EngineArgs.create_engine_config

    # A registered quantization config would displace the checkpoint's own, whose class vLLM's models test for. So vLLM
    # configures itself as if it had no --quantization, and only its loader is exchanged.
    @functools.wraps(create)
    def create_engine_config(self: EngineArgs, *args: Any, **kwargs: Any) -> Any:
        if self.quantization != "moeblas":
            return create(self, *args, **kwargs)
        _check_version()
        from ._loader import check_plugins, use_moeblas

        check_plugins(self.model)
        self.quantization = None
        try:
            return use_moeblas(create(self, *args, **kwargs))
        finally:
            self.quantization = "moeblas"

    EngineArgs.create_engine_config = create_engine_config


def _check_version() -> None:
    import vllm

    if not _OLDEST <= tuple(map(int, re.findall(r"\d+", vllm.__version__)[:2])) <= _NEWEST:
        oldest, newest = ("{}.{}".format(*version) for version in (_OLDEST, _NEWEST))
        raise ValueError(
            f"--quantization moeblas needs vLLM {oldest} to {newest}, but this is {vllm.__version__}: "
            "install one of those, or a release of moeblas that knows this one"
        )
