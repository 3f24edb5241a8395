"""Runs plain processes, and answers the few of Docker's commands that runtimes/docker's scripts give.

So one job, one swap and one rollback serve containers and processes alike. There is no daemon: each server has a
supervisor, and the rest is in files. It runs joined to the modules that it imports.
"""

import argparse
import contextlib
import functools
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import time
from typing import Any

from instinct_serve.inside.process_records import (
    ENGINE,
    LOG_BYTES,
    MARK,
    RECORD_FORMAT,
    Record,
    read,
    records,
    send,
    stamp,
    this_place,
)
from instinct_serve.inside.supervisor import Supervisor, ignore_no_signal
from instinct_serve.inside.user_unit import add_unit, remove_unit, systemctl

_START_SECONDS = _KILL_SECONDS = 60
_SESSION = ("HOME", "LOGNAME", "PATH", "LD_LIBRARY_PATH")
_VALUED = ("--filter", "--format", "--restart", "--tail", "--since", "--until", "-t", "-s")


def named(word: str) -> "list[Record]":
    return [one for one in records() if (len(word) >= 12 and one.id.startswith(word)) or name_of(one) == word]


def the(word: str) -> Record:
    return (named(word) or sys.exit(f"No such container: {word}"))[0]


def name_of(record: Record) -> Any:
    return record.settings().get("Name")


def filled(template: str, facts: Any) -> str:
    """{{.A.B}}, {{json .A.B}} and {{json (index .A.B "key")}}."""

    def value(match: "re.Match[str]") -> str:
        found = functools.reduce(dict.__getitem__, filter(None, match[2].split(".")), facts)
        found = found.get(match[3], "") if match[3] else found
        return found if isinstance(found, str) and not match[1] else json.dumps(found)

    return re.sub(r'\{\{(json )?(?:\(index )?([.\w]+)(?: "([^"]*)"\))?\}\}', value, template)


def run(options: Any) -> None:
    """`run DESCRIPTION`. The values of its secrets come from this environment. With --rm it runs in the foreground."""
    wanted, record = json.loads(options.words[0]), Record(os.urandom(32).hex())
    for twin in named(wanted["name"]):
        if twin.state()["Running"]:
            sys.exit(f"The name {wanted['name']} is already in use by a process of yours.")
        remove(twin)
    secrets = {name: os.environ[name] for name in wanted["secret_names"] if name in os.environ}
    env = {name: value for name, value in os.environ.items() if not re.search(wanted["not_inherited"], name)}
    env |= {**wanted["env"], **secrets, MARK: record.id, "INSTINCT_HEALTH_FILE": f"{record.folder}/health.json"}
    for name, folders in wanted["search_first"].items():
        env[name] = ":".join(filter(None, [folders, env.get(name)]))
    config = wanted["config"]
    config["Env"] += [f"{name}={value}" for name, value in secrets.items()]
    os.mkdir(record.folder, 0o700)
    record.save(
        {"format": RECORD_FORMAT, "Name": wanted["name"], "Created": stamp(), "Image": "", "Config": config}
        | {"Host": [socket.gethostname(), this_place()], "Mounts": wanted["mounts"]}
        | {"HostConfig": {"RestartPolicy": {"Name": "no"}, "PortBindings": {}, "Devices": []}}
        | {"Process": {"Argv": wanted["argv"], "Env": env, "Python": wanted["python"], "Health": wanted["health"]}}
    )
    if options.rm:
        record.set_state(Status="running", StartedAt=stamp())
        ignore_no_signal()
        os.execvpe(wanted["argv"][0], wanted["argv"], env | {"INSTINCT_JOB": os.environ["INSTINCT_JOB"]})
    if wanted["has_unit"]:
        add_unit(record)
    launch(record)
    print(record.id)


def launch(record: Record) -> None:
    before = record.state()
    if before["Running"]:
        return
    if not systemctl(record, "start"):
        remove_unit(record)
        # With nothing of the job that asked for it, whose end must not be its own.
        quiet: Any = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
        argv = [sys.executable, "-I", "-S", ENGINE, "supervise", record.id]
        env = {name: os.environ[name] for name in _SESSION if name in os.environ}
        subprocess.Popen(argv, env=env, cwd="/", start_new_session=True, **quiet)
    end = time.monotonic() + _START_SECONDS
    while record.state()["StartedAt"] == before["StartedAt"]:
        if time.monotonic() > end:
            halt(record, 0)
            sys.exit(f"The process did not start. See whether the disk of {record.folder} is full.")
        time.sleep(0.02)


def halt(record: Record, seconds: float) -> None:
    if pid := record.state()["Pid"]:
        send(pid, signal.SIGTERM)
    end = time.monotonic() + seconds
    while record.state()["Pid"]:
        if time.monotonic() > end + _KILL_SECONDS:
            sys.exit("Its processes do not end, as when a GPU has hung. See: sudo dmesg | grep amdgpu")
        if time.monotonic() > end:
            record.end_members(signal.SIGKILL, 1)
        time.sleep(0.02)
    if not record.end_members(signal.SIGKILL, _KILL_SECONDS):
        sys.exit("Its workers do not end, as when a GPU has hung. See: sudo dmesg | grep amdgpu")


def remove(record: Record) -> None:
    halt(record, 0)
    remove_unit(record)
    shutil.rmtree(record.folder, ignore_errors=True)


def stop(options: Any) -> None:
    for record in map(the, options.words):
        if record.settings()["HostConfig"]["RestartPolicy"]["Name"] != "always":
            systemctl(record, "disable")
        halt(record, float(options.t[0]))
        systemctl(record, "stop")


def update(options: Any) -> None:
    record, policy = the(options.words[0]), options.restart[0]
    settings = record.settings()
    settings["HostConfig"]["RestartPolicy"]["Name"] = policy
    record.save(settings)
    systemctl(record, "enable" if policy in ("always", "unless-stopped") else "disable")


def rename(options: Any) -> None:
    record = the(options.words[0])
    record.save(record.settings() | {"Name": options.words[1]})


def ps(options: Any) -> None:
    def fits(record: Record, kind: str, text: str) -> bool:
        if kind == "label":
            key, has_value, value = text.partition("=")
            labels = record.settings().get("Config", {}).get("Labels", {})
            return key in labels and (not has_value or labels[key] == value)
        return record.id.startswith(text) if kind == "id" else bool(re.search(text, name_of(record) or ""))

    for record in records():
        if all(fits(record, *one.split("=", 1)) for one in options.filter):
            facts = {"State": record.state()["Status"], "Names": name_of(record)}
            print(filled(options.format[0], facts) if options.format else record.id[: None if options.no_trunc else 12])


def inspect(options: Any) -> None:
    for word in options.words:
        record = the(word)
        state, settings = record.state(), record.settings() or sys.exit(f"No such container: {word}")
        del settings["Process"]
        more = {"Id": record.id, "ID": record.id, "State": state, "RestartCount": state.get("Restarts", 0)}
        print(filled(options.format[0], settings | more | {"NetworkSettings": {"Ports": {}}}))


def logs(options: Any) -> None:
    record, since, until = the(options.words[0]), "".join(options.since), "".join(options.until)
    count = int(options.tail[0]) if options.tail else sys.maxsize
    for size in (1 << 18, 4 * LOG_BYTES):  # most looks need only the end
        text = b""
        for path in (record.log, f"{record.log}.1"):
            with contextlib.suppress(OSError), open(path, "rb") as file:
                file.seek(max(0, os.path.getsize(path) - size + len(text)))
                text = file.read() + text
        lines = text.split(b"\n")[len(text) >= size : -1]
        if len(text) < size or len(lines) >= count or lines[0] < since.encode():
            break
    for line in lines[-count:] if count else ():
        at, _, said = line.partition(b" ")
        if at >= since.encode() and not (until and at >= until.encode()):
            sys.stdout.buffer.write((line if options.timestamps else said) + b"\n")


def top(options: Any) -> None:
    for pid in the(options.words[0]).members():
        ticks = read(f"/proc/{pid}/stat").rpartition(") ")[2].split()[11:13]
        print(pid, *ticks, read(f"/proc/{pid}/comm").strip())


def wait(options: Any) -> None:
    record = the(options.words[0])
    while record.state()["Running"]:
        time.sleep(0.2)


def kill(options: Any) -> None:
    send(the(options.words[0]).state()["Pid"] or sys.exit("It is not running."), signal.Signals[f"SIG{options.s[0]}"])


def execute(word: str, program: str, *words: str) -> None:
    """With the server's environment and Python. It ends with the server."""
    record = the(word)
    if not record.state()["Running"]:
        sys.exit("It is not running.")
    process = record.settings()["Process"]
    program = process["Python"] if program == "python3" else program
    os.chdir(record.folder)
    os.execvpe(program, [program, *words], process["Env"])


def main(verb: str, *words: str) -> None:
    if verb == "exec":
        return execute(*words[words[0] == "-i" :])
    if verb in ("volume", "network", "image"):
        sys.exit(words[0] == "inspect")  # a process has none of these
    if verb == "rm":
        for record in (one for word in words for one in named(word)):
            remove(record)
        return None
    parser = argparse.ArgumentParser(prog=verb)
    parser.add_argument("words", nargs="*")
    for flag in _VALUED:
        parser.add_argument(flag, *["-f"] * (flag == "--format"), action="append", default=[])
    for flag in ("-a", "-q", "--rm", "--no-trunc", "--timestamps"):
        parser.add_argument(flag, action="store_true")
    verbs: Any = {one.__name__: one for one in (run, stop, update, rename, ps, inspect, logs, top, wait, kill)}
    verbs["start"] = lambda options: launch(the(options.words[0]))
    verbs["supervise"] = lambda options: Supervisor(the(options.words[0])).run()
    verbs[verb](parser.parse_args(words))
    return None


if __name__ == "__main__":
    try:
        main(*sys.argv[2 if sys.argv[1] == "container" else 1 :])
    except OSError as error:
        sys.exit(f"{type(error).__name__}: {error}")
