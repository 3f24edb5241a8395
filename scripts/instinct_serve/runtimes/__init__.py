"""The only code that knows what runs a container."""

from instinct_serve.runtimes.docker.inventory import inspect_host

__all__ = ["inspect_host"]
