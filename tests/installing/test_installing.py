"""The three ways to install, each used from outside the checkout."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import venv
import zipfile
from pathlib import Path

import pytest
import skills_ref

from cli.in_process import done, refused, serve
from instinct_serve import entry, packages
from instinct_serve.cli.commands import completion
from instinct_serve.paths import SKILL_NAME
from rig import cli, scripted
from rig.cli import CHECKOUT
from serving.support import MODEL, answer_of, containers
from tuning import support as tuning

SKILL_FILES = ("SKILL.md", "reference.md", "docs", "data", "scripts")
PLAN = ("plan", "--gpu", "mi300x")
NO_INSTALL = {"INSTINCT_NO_INSTALL": "1"}
# Root would write to a read-only folder.
OBEYING_PERMISSIONS = ["setpriv", "--bounding-set=-dac_override", "--inh-caps=-dac_override"] * (os.geteuid() == 0)


def run(*argv, env=None, cwd="/"):
    environment = cli.changed(os.environ, {"PYTHONPATH": None, "INSTINCT_NO_INSTALL": None, **(env or {})})
    return cli.finish(subprocess.Popen(list(map(str, argv)), env=environment, cwd=cwd, **cli.PIPES))


def copy_of(names, folder):
    folder.mkdir(parents=True)
    for name in names:
        if (CHECKOUT / name).is_dir():
            shutil.copytree(CHECKOUT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__", "recipes_*"))
        else:
            shutil.copy(CHECKOUT / name, folder)
    return folder


def files_in(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file() and path.suffix != ".pyc"}


def bare_python(folder):
    venv.create(folder, symlinks=True)
    return folder / "bin/python"


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    """Has the standard library alone."""
    return bare_python(tmp_path_factory.mktemp("bare"))


@pytest.fixture
def copied(tmp_path):
    return copy_of(SKILL_FILES, tmp_path / "my skills" / SKILL_NAME)


@pytest.fixture
def project(tmp_path):
    return copy_of((*SKILL_FILES, "pyproject.toml", "README.md", ".gitignore"), tmp_path / "project")


def plans_the_default_model(reply):
    plan = done(reply)
    return (plan["model_id"], plan["fit"]["verdict"], plan["max_model_len"]) == ("Qwen/Qwen3.5-9B", "go", 262144)


def check_install_skill(command, python, tmp_path):
    skill = Path(done(run(*command, "install-skill", tmp_path / "skills", "--format", "json"))["path"])
    assert skills_ref.validate(skill) == []
    assert files_in(skill) == files_in(copy_of(SKILL_FILES, tmp_path / "expected"))
    linked = re.findall(r"\bdocs/[\w-]+\.md", (skill / "SKILL.md").read_text())
    assert [page for page in ("docs/python.md", *linked) if not (skill / page).is_file()] == []
    assert os.access(skill / "scripts/serve.py", os.X_OK)
    assert plans_the_default_model(run(python, skill / "scripts/serve.py", *PLAN, "--offline"))


def check_it_serves(command, host, tmp_path):
    """From a command that the user has, to a tuned endpoint."""

    def do(*words):
        return done(run(*command, *words, "--format", "json"))

    tuning.add_image(host, tmp_path)
    scripted.cache_checkpoint(host.hub_cache(), MODEL)
    rules = json.dumps([{"speeds": [100], "recalls": True}])
    docker = f"docker run --device /dev/kfd --device /dev/dri -e 'SCENARIO={rules}'"
    (tmp_path / "run.sh").write_text(f"{docker} {tuning.IMAGE} {MODEL} --max-model-len 4096")
    do("import", tmp_path / "run.sh", "--out", tmp_path / "stack.yaml")
    (service,) = do("apply", tmp_path / "stack.yaml", "--yes", *host.flags("paramiko"))["services"]
    assert (service["max_model_len"], answer_of(host, service["port"])) == (4096, MODEL)
    do("down", tmp_path / "stack.yaml", *host.flags())
    name = do("up", MODEL, "--image", tuning.IMAGE, "--env", f"SCENARIO={rules}", "--yes", *host.flags())["name"]
    tuned = do("tune", name, *tuning.LOAD, "--trials", "1", "--yes")
    assert (len(tuned["trials"]), containers(host), answer_of(host)) == (2, [name], MODEL)


def installed_from(way, project, tmp_path):
    """The command, in a Python that had no package before."""
    own = bare_python(tmp_path / "venv")
    if way == "a copied folder":
        return [own, copy_of(SKILL_FILES, tmp_path / "my skills") / "scripts/serve.py"]
    if way == "a wheel":
        done(run(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path / "dist", project))
        source = next(tmp_path.glob("dist/*.whl"))
    else:
        for words in (
            ["init"],
            ["add", "."],
            ["-c", "user.name=t", "-c", "user.email=t@localhost", "commit", "-m", "all"],
        ):
            done(run("git", *words, cwd=project))
        source = f"git+file://{project}"
    done(run(sys.executable, "-m", "pip", "--python", own, "install", "--no-compile", source))
    shutil.rmtree(project)
    return [own.with_name("instinct-serve")]


def test_a_copied_folder_plans_with_no_package_and_no_network(copied, python, tmp_path):
    reply = run(python, copied / "scripts/serve.py", *PLAN, "--offline")
    assert plans_the_default_model(reply) and reply.stderr == ""
    check_install_skill([python, copied / "scripts/serve.py"], python, tmp_path)


def test_a_copied_folder_detects_and_validates_with_no_package(copied, python, gpu_host):
    flags = gpu_host.flags()
    detected, validated = (run(python, copied / f"scripts/{name}.py", *flags) for name in ("detect", "validate"))
    assert (done(detected)["gpu_count"], done(validated)["ready"]) == (8, True)
    assert detected.stderr == validated.stderr == ""


def test_a_plan_goes_on_when_the_packages_cannot_be_fetched(copied, python, closed_port, tmp_path):
    (tmp_path / "pip only").mkdir()
    (tmp_path / "pip only/pip").symlink_to(Path(pytest.__file__).parents[1] / "pip")
    no_index = {"PIP_CONFIG_FILE": os.devnull, "PIP_INDEX_URL": f"http://127.0.0.1:{closed_port}/"}
    env = {**dict.fromkeys(name for name in os.environ if name.startswith("PIP_")), **no_index}
    reply = run(python, copied / "scripts/serve.py", *PLAN, env={**env, "PYTHONPATH": tmp_path / "pip only"})
    assert plans_the_default_model(reply) and reply.stderr.count("Installing") == 1
    assert "the package index cannot be reached" in reply.json["warnings"][0]
    assert not any(Path(os.environ["XDG_CACHE_HOME"], "instinct-serve").iterdir())


def test_the_opt_out_names_the_packages_and_installs_nothing(copied, python):
    reply = run(python, copied / "scripts/serve.py", "export", "compose", *PLAN[1:], "--out", "-", env=NO_INSTALL)
    assert "pip install" in refused(reply, "missing_package")
    assert not Path(os.environ["XDG_CACHE_HOME"]).exists()


@pytest.mark.network
def test_a_package_that_is_missing_or_old_goes_into_a_private_folder_once(copied, hub, tmp_path):
    hub.add_model("Acme/Chat-1B", scripted.checkpoint_files())
    python = bare_python(tmp_path / "old")
    system = next(tmp_path.glob("old/lib/*/site-packages"))
    scripted.write_checkpoint(
        system, {"huggingface_hub/__init__.py": b"", "huggingface_hub-0.36.0.dist-info/METADATA": b""}
    )
    before = files_in(system)
    estimate = [python, copied / "scripts/estimate_vram.py", "--model-id", "Acme/Chat-1B", "--gpu", "mi300x"]
    first, second = run(*estimate), run(*estimate, env=NO_INSTALL)
    assert done(first)["fit"] == done(second)["fit"]
    assert "Installing" in first.stderr and second.stderr == ""
    assert files_in(system) == before


@pytest.mark.network
def test_import_installs_only_its_own_packages(copied, python, tmp_path):
    (tmp_path / "serve.sh").write_text("vllm serve acme/model\n")
    words = [python, copied / "scripts/serve.py", "import", tmp_path / "serve.sh", "--offline"]
    done = subprocess.run(words, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    (folder,) = {path.parent.parent for path in Path(os.environ["XDG_CACHE_HOME"]).glob("*/packages-*/bin/shfmt*")}
    assert not (folder / "paramiko").exists()


def test_a_read_only_folder_keeps_its_recipes_in_the_users_cache(copied, python, tmp_path):
    recipe = {"meta": {"tasks": ["text"]}, "model": {"model_id": "Acme/Chat-1B"}}
    (tmp_path / "recipes/models/Acme").mkdir(parents=True)
    (tmp_path / "recipes/models/Acme/Chat-1B.yaml").write_text(json.dumps(recipe))
    before = files_in(copied)
    subprocess.run(["chmod", "-R", "a-w", copied], check=True)
    sync = [sys.executable, copied / "scripts/sync_recipes.py", "--source", tmp_path / "recipes", "--offline"]
    assert done(run(*OBEYING_PERMISSIONS, *sync, env={"INSTINCT_HOME": None}))["model_count"] == 1
    assert Path(os.environ["XDG_CACHE_HOME"], "instinct-serve/recipes_cache.json").is_file()
    command = [*OBEYING_PERMISSIONS, python, copied / "scripts/serve.py"]
    assert plans_the_default_model(run(*command, *PLAN, "--offline", env={"INSTINCT_HOME": None}))
    check_install_skill(command, python, tmp_path)
    assert files_in(copied) == before
    assert "read-only" in refused(run(*command, *PLAN, "--offline", "--out", copied / "SKILL.md"), "usage")


def test_a_wheel(project, python, tmp_path):
    (project / "data/recipes_cache.json").write_text("{}")
    done(run(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path / "dist", project))
    wheel = next(tmp_path.glob("dist/*.whl"))
    assert not [name for name in zipfile.ZipFile(wheel).namelist() if "recipes_cache" in name]
    own = bare_python(tmp_path / "venv")
    done(run(sys.executable, "-m", "pip", "--python", own, "install", "--no-deps", "--no-index", "--no-compile", wheel))
    shutil.rmtree(project)
    command = own.with_name("instinct-serve")
    assert plans_the_default_model(run(command, *PLAN, "--format", "json", env=NO_INSTALL))
    shown = run(command, *PLAN, "--offline", env={"PATH": command.parent})
    assert "Memory of one GPU" in shown.stdout and "Next: instinct-serve up" in shown.stdout
    check_install_skill([command], python, tmp_path)


@pytest.mark.network
@pytest.mark.parametrize("way", ["a copied folder", "a wheel", "a git URL"])
def test_each_way_serves(way, project, python, gpu_host, tmp_path, monkeypatch, closed_port):
    # Only the package index is real.
    for name in ("HF_ENDPOINT", "INSTINCT_DOCKER_HUB_URL", "INSTINCT_RECIPES_SOURCE"):
        monkeypatch.setenv(name, f"http://127.0.0.1:{closed_port}")
    command = installed_from(way, project, tmp_path)
    check_it_serves(command, gpu_host, tmp_path)
    exported = run(*command, "export", "kubernetes", *PLAN[1:], "--offline", "--out", "-", env=NO_INSTALL)
    assert "kind: Deployment" in exported.stdout
    assert (run(*command, "completion", "bash").code == 0) == (way != "a copied folder")
    check_install_skill(command, python, tmp_path)


def test_install_skill_updates_its_own_copy_and_keeps_the_recipes(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("CLAUDE_CONFIG_DIR", raising=False)
    skill = Path(done(serve("install-skill"))["path"])
    assert skill == tmp_path / ".claude/skills" / SKILL_NAME
    fresh = files_in(skill)
    for name in ("notes.md", "data/recipes_cache.json", "scripts/instinct_serve/retired.py"):
        (skill / name).write_text("{}")
    done(serve("install-skill"))
    assert files_in(skill) == fresh | {"notes.md", "data/recipes_cache.json"}


@pytest.mark.parametrize(
    "theirs", [["notes.md"], [".git/HEAD", "SKILL.md"], [".git/HEAD", "scripts/instinct_serve/mine.py"]]
)
def test_install_skill_leaves_somebodys_work_alone(tmp_path, theirs):
    for name in theirs:
        (tmp_path / SKILL_NAME / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / SKILL_NAME / name).write_text("mine")
    refused(serve("install-skill", tmp_path, "--yes"), "install_failed")
    assert files_in(tmp_path / SKILL_NAME) == set(theirs)


@pytest.mark.parametrize("linked", [False, True], ids=["a folder", "a link"])
def test_another_skill_of_the_name_needs_a_yes_and_is_kept(tmp_path, linked):
    target = tmp_path / "skills" / SKILL_NAME
    theirs = scripted.write_checkpoint(tmp_path / "theirs" if linked else target, {"SKILL.md": b"x", "evals/a": b"y"})
    if linked:
        target.parent.mkdir()
        target.symlink_to(theirs)
    asked = serve("install-skill", target.parent)
    refused(asked, "confirmation_required")
    assert files_in(target) == {"SKILL.md", "evals/a"} and asked.json["replaces"] == str(target)
    replaced = done(serve(*shlex.split(asked.json["next"])[2:]))
    assert files_in(Path(replaced["kept_in"])) == {"SKILL.md", "evals/a"}
    assert [*target.parent.iterdir()] == [target] and skills_ref.validate(target) == []
    assert not (target / "evals").exists()


@pytest.mark.parametrize(
    ("words", "variables", "folder"),
    [
        ("--agent Codex", {}, "home/.agents/skills"),
        ("--agent cursor --project", {}, ".agents/skills"),
        ("--project", {"CLAUDE_CONFIG_DIR": "work"}, ".claude/skills"),
        ("", {"CLAUDE_CONFIG_DIR": "work"}, "work/skills"),
        ("--agent opencode", {"XDG_CONFIG_HOME": "config"}, "config/opencode/skills"),
    ],
)
def test_install_skill_knows_the_agents_folders(words, variables, folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, value in {"HOME": "home", **variables}.items():
        monkeypatch.setenv(name, str(tmp_path / value))
    done(serve("install-skill", *words.split()))
    assert [*tmp_path.rglob("SKILL.md")] == [tmp_path / folder / SKILL_NAME / "SKILL.md"]
    refused(serve("install-skill", "elsewhere", "--agent", "codex"), "usage")


def test_the_validator_can_fail_and_the_skill_is_short(copied):
    text = (copied / "SKILL.md").read_text()
    assert len(text.splitlines()) < 150 and skills_ref.validate(copied) == []
    (copied / "SKILL.md").write_text(text.replace(f"name: {SKILL_NAME}", "name: Another"))
    assert skills_ref.validate(copied)


def test_the_requirements_agree_everywhere():
    def listed(pattern, file):
        return tuple(re.findall(r'"(.+?)"', re.search(pattern, file.read_text())[1]))

    scripts = list(CHECKOUT.glob("scripts/*.py"))
    assert len(scripts) == 5
    assert listed(r"(?s)\ndependencies = \[(.*?)\]", CHECKOUT / "pyproject.toml") == (
        *packages.REQUIREMENTS,
        completion.REQUIREMENT,
    )
    for script in scripts:
        header = r'(?s)# /// script\n# requires-python = ">=3.10"\n# dependencies = \[(.*?)\]\n# ///\n'
        assert listed(header, script) == packages.REQUIREMENTS


def test_an_old_python_gets_an_error_object(monkeypatch, capsys):
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="1"):
        patch.setattr(sys, "version_info", (3, 9, 18))
        entry.run("detect")
    assert json.loads(capsys.readouterr().out)["error"]["code"] == "python_too_old"
