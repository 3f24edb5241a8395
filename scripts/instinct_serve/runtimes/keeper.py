"""Commands that run inside/keeper.py in a container."""

from instinct_serve.files import source


def keeper_command(*words: str) -> list[str]:
    return ["python3", "-I", "-S", "-c", source("inside/keeper.py"), *words]


def health_command(address: str, restarts: bool) -> list[str]:
    return keeper_command("health", address, *["restart"] * restarts)
