"""The containers that `docker run`, `apptainer exec` and Slurm's container options describe."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence

from instinct_serve.importing.found import Bind, Container, Published, located, refusal
from instinct_serve.importing.options import Options, options_of
from instinct_serve.importing.unknowns import masked, require_known, unknown, unmasked

EnvFile = Callable[[str], Mapping[str, str]]
_BROKEN_OFF = "See that each of its lines but the last ends with \\, and that no comment or blank line parts them."


def of_docker(words: Sequence[str], env: Mapping[str, str], folder: str, env_file: EnvFile) -> Container:
    """`words` follow `docker run`, and `env` is that of the docker command itself."""
    options, rest = options_of("docker", words)
    if not rest:
        raise refusal("A `docker run` names no image.", _BROKEN_OFF)
    name, entrypoint, binds, ports, others = "", None, [], [], []
    for option, value in options:
        if option == "--name":
            name = value
        elif option == "--entrypoint":
            entrypoint = tuple(re.findall(r'"([^"]*)"', value) if value.startswith("[") else filter(None, [value]))
        elif option in ("-v", "--volume"):
            binds.append(volume(value, folder))
        elif option == "--mount" and (bind := _mount(value, folder)):
            binds.append(bind)
        elif option in ("-p", "--publish"):
            ports.append(published(value))
        elif option not in ("-e", "--env", "--env-file"):
            others.append((option, value))
    inner = variables(options, env, env_file)
    return Container(rest[0], name, entrypoint, rest[1:], inner, tuple(binds), tuple(ports), tuple(others))


def variables(options: Options, env: Mapping[str, str], env_file: EnvFile) -> dict[str, str]:
    """Docker lets -e win over --env-file, in any order."""
    files = {
        name: value for option, path in options if option == "--env-file" for name, value in env_file(path).items()
    }
    return files | assignments((value for option, value in options if option in ("-e", "--env")), env)


def assignments(words: Iterable[str], env: Mapping[str, str]) -> dict[str, str]:
    """NAME=VALUE, or NAME alone for the value in `env`."""
    found = {}
    for word in words:
        name, has_value, value = word.partition("=")
        require_known([name], "The name of a container's variable")
        found[name] = value if has_value else env.get(name, unknown("unset", name))
    return found


def of_apptainer(words: Sequence[str], env: Mapping[str, str], folder: str, env_file: EnvFile) -> Container:
    """`words` follow `apptainer exec` or `run`."""
    options, rest = options_of("apptainer", words)
    if not rest:
        raise refusal("An Apptainer command names no image.", _BROKEN_OFF)
    is_clean = any(option in ("-e", "--cleanenv", "-C", "--containall", "--compat") for option, _ in options)
    inner = {name: value for name, value in env.items() if not (is_clean or re.match("SINGULARITY|APPTAINER", name))}
    lists = [value for name, value in env.items() if re.fullmatch("(SINGULARITY|APPTAINER)_BIND(PATH)?", name)]
    for prefix in ("SINGULARITYENV_", "APPTAINERENV_"):
        inner |= {name.removeprefix(prefix): value for name, value in env.items() if name.startswith(prefix)}
    binds, others = [], []
    for option, value in options:
        if option in ("-B", "--bind"):
            lists.append(value)
        elif option == "--mount" and (bind := _mount(value, folder)):
            binds.append(bind)
        elif option == "--env":
            inner |= assignments(re.split(r",(?=[A-Za-z_]\w*=)", value), env)
        elif option == "--env-file":
            inner |= env_file(value)
        else:
            others.append(("--workdir" if option in ("--pwd", "--cwd") else option, value))
    binds += _bind_list(",".join(lists), folder)
    image = rest[0].removeprefix("docker://") if "://" in rest[0] else located(rest[0], folder)
    return Container(image, "", None, rest[1:], inner, tuple(binds), (), tuple(others), shares_host=True)


def of_srun(options: Options, command: Sequence[str], env: Mapping[str, str], folder: str) -> Container | None:
    """With Pyxis, srun starts the container itself."""
    given = dict(options)
    if "--container-image" not in given:
        return None
    image = given["--container-image"].removeprefix("docker://").replace("#", "/")
    binds = tuple(_bind_list(given.get("--container-mounts", ""), folder))
    workdir = (("--workdir", given["--container-workdir"]),) if "--container-workdir" in given else ()
    return Container(image, "", (), tuple(command), env, binds, (), workdir, shares_host=True)


def volume(text: str, folder: str, may_be_named: bool = True) -> Bind:
    source, target, modes = [*map(unmasked, masked(text).split(":")), "", ""][:3]
    if may_be_named and not target:
        return Bind("", located(source, "/"), is_volume=True)
    is_named = may_be_named and re.fullmatch(r"\w[\w.-]*", source) is not None
    source = source if is_named else located(source, folder)
    return Bind(source, located(target or source, "/"), "ro" not in modes.split(","), is_named)


def published(text: str) -> Published:
    address, outer, inner = ["", "", *map(unmasked, masked(text).removesuffix("/tcp").rsplit(":", 2))][-3:]
    return Published(address.strip("[]") or "0.0.0.0", outer, inner)


def _bind_list(text: str, folder: str) -> list[Bind]:
    return [volume(one.strip(), folder, may_be_named=False) for one in text.split(",") if one.strip()]


def _mount(text: str, folder: str) -> Bind | None:
    given = dict(field.partition("=")[::2] for field in text.split(","))
    source = given.get("source") or given.get("src", "")
    target = given.get("target") or given.get("destination") or given.get("dst")
    kind = given.get("type", "volume")
    if not target or kind not in ("bind", "volume"):
        return None
    is_writable = given.get("readonly", given.get("ro", "false")) in ("false", "0")
    return Bind(
        located(source, folder) if kind == "bind" else source, located(target, "/"), is_writable, kind != "bind"
    )
