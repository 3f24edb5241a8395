"""Serve a model with vLLM on AMD Instinct GPUs. docs/python.md shows the API."""

import importlib

__version__ = "0.2.0"
__all__ = ["Client", "Endpoint", "Plan", "Refusal", "Request", "Status"]
_HOMES = ["api", "serving.endpoint", "planning.plan", "errors", "planning.request", "formats.status"]

# Names load at their first use: every script starts here, also on a Python that is too old for the rest.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from instinct_serve.api import Client
    from instinct_serve.errors import Refusal
    from instinct_serve.formats.status import Status
    from instinct_serve.planning.plan import Plan
    from instinct_serve.planning.request import Request
    from instinct_serve.serving.endpoint import Endpoint
else:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError("instinct_serve has no " + name)
        return getattr(importlib.import_module("instinct_serve." + _HOMES[__all__.index(name)]), name)
