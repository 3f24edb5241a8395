"""The repository as a plugin and for `npx skills add`, judged by those tools themselves on a rig host."""

import json
import shutil
import sys

import pytest

from cli.in_process import HARDWARE, done
from instinct_serve import __version__
from instinct_serve.paths import SKILL_NAME
from rig import clients, rootfs, skills_cli
from rig.cli import CHECKOUT

QUIET = {"DISABLE_TELEMETRY": "1", "DO_NOT_TRACK": "1", "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1"}


@pytest.fixture
def clone(gpu_host):
    """The files that git would hand out."""
    folder = gpu_host.home() / "clone"
    for name in rootfs.output(
        "git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=CHECKOUT
    ).splitlines():
        if (CHECKOUT / name).is_file():
            shutil.copy(CHECKOUT / name, rootfs.inside(folder, name))
    return folder


def plans(host, skill):
    return done(host.run([sys.executable, skill / "scripts/serve.py", "plan", *HARDWARE]))["fit"]["verdict"] == "go"


def test_it_installs_as_a_plugin(gpu_host, clone):
    def plugin(*words):
        return gpu_host.run([clients.program("claude"), "plugin", *words], env=QUIET)

    manifest = clone / ".claude-plugin/plugin.json"
    for path in (clone, manifest):
        done(plugin("validate", path, "--strict"))
    done(plugin("marketplace", "add", clone))
    done(plugin("install", f"{SKILL_NAME}@instinct-serve"))
    (installed,) = (one for one in done(plugin("list", "--json")) if SKILL_NAME in one["id"])
    assert installed["enabled"] and not installed.get("errors")
    assert "Skills (1)" in plugin("details", SKILL_NAME).stdout
    assert plans(gpu_host, clone / installed["installPath"])

    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"skills": ["./absent"]}))
    assert plugin("validate", manifest, "--strict").code == 1


def test_it_installs_through_skills_add(gpu_host, clone):
    def skills(*words):
        return gpu_host.run([*skills_cli.command(), *words], env=QUIET)

    assert "Found 1 skill" in skills("add", clone, "--list").stdout
    done(skills("add", clone, "--global", "--agent", "claude-code", "codex", "--yes"))
    shutil.rmtree(clone)
    link, copy = (gpu_host.home() / agent / "skills" / SKILL_NAME for agent in (".claude", ".agents"))
    assert link.resolve() == copy and (copy / "docs").is_dir() and plans(gpu_host, link)
    # Our own installer knows the same folder, and takes that copy for ours.
    assert done(gpu_host.run_script("serve", "install-skill", "--agent", "codex"))["path"] == str(copy)


def test_the_plugin_has_the_tools_version():
    """Claude Code updates an installed plugin only when this changes."""
    assert json.loads((CHECKOUT / ".claude-plugin/plugin.json").read_text())["version"] == __version__
