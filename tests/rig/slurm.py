"""Real Slurm and Apptainer on rig hosts: a login node with no GPU and no engine, and two compute nodes."""

import os
import shutil
import tarfile
from contextlib import ExitStack, closing
from io import BytesIO
from pathlib import Path

from rig import cli, cpu_vllm, rootfs, scripted
from rig.cache import CACHE, cached
from rig.cluster import Cluster
from rig.gpus import Gpus
from rig.host import USERS, GpuHost, wait_until
from rig.needs import need_program, need_rig

USER = "member"
GPUS = Gpus(count=4)
APPTAINER = CACHE / "apptainer/bin/apptainer"
_WRAPPER = f'#!/bin/sh\nPATH=$PATH:{APPTAINER.parent} exec {APPTAINER} "$@"\n'
_SETTINGS = """ClusterName=rig
SlurmctldHost=node0
SlurmUser=root
StateSaveLocation={state}
SlurmdSpoolDir=/run/slurmd
SlurmctldPidFile=/run/slurmctld.pid
SlurmdPidFile=/run/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
KillWait=5
SchedulerParameters=batch_sched_delay=0,sched_interval=1,sched_min_interval=0
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
DefMemPerCPU=1024
SlurmdParameters=config_overrides
ReturnToService=2
PreemptType=preempt/partition_prio
PreemptMode=CANCEL
GresTypes=gpu
NodeName=node[1-2] CPUs=64 RealMemory=512000 Gres=gpu:mi300x:4
PartitionName=gpu Nodes=node[1-2] Default=YES MaxTime=08:00:00 State=UP
PartitionName=urgent Nodes=node[1-2] PriorityTier=9 AllowGroups=root State=UP
"""


def need_slurm() -> None:
    need_rig(None)
    for program in ("slurmctld", "slurmd"):
        need_program(f"/usr/sbin/{program}", program)
    need_program("sbatch", "slurm-client")
    need_program("/usr/sbin/munged", "munge")
    need_program(str(APPTAINER), f"apptainer from conda-forge into {APPTAINER.parents[1]}")


class Slurm:
    """Partition `gpu` has node1 and node2, of four MI300X each. They share the login node's homes.

    Jobs of the partition `urgent`, which is root's, pre-empt the others."""

    def __init__(self) -> None:
        with ExitStack() as cleanup:
            self.login, *self.nodes = cleanup.enter_context(closing(Cluster(3, engine=None, gpus=GPUS)))
            self.home, self.state = self.login.home(USER), self.login.folder / "slurm"
            self._start()
            self.close = cleanup.pop_all().close

    def serve(self, *args: object, via: str = "local", **options) -> cli.Reply:
        return self.login.run_script("serve", *args, via=via, user=USER, **options)

    def run(self, *argv: object, **options) -> cli.Reply:
        return cli.finish(self.login.popen(argv, USER, cwd=self.home), **options)

    def admin(self, *argv: object) -> str:
        return self.login.output(*argv)

    def node(self, name: str) -> GpuHost:
        return next(node for node in self.nodes if node.alias == name)

    def jobs(self) -> list[str]:
        """The ids of USER's jobs that wait or run."""
        return self.admin("squeue", "-h", "-u", USER, "-t", "PD,R", "-o", "%i").split()

    def fill(self, partition: str = "gpu") -> str:
        """A job of root's that wants every GPU."""
        options = ["--parsable", "-N2", "--gpus-per-node=4", "-t60", "-o/dev/null", "-p", partition]
        return self.admin("sbatch", *options, "--wrap", "sleep 3600")

    def add_model(self, model: str, **config: object) -> str:
        scripted.cache_checkpoint(self.login.hub_cache(USER), model, scripted.checkpoint_files(**config))
        return self._given(model)

    def add_real_model(self) -> str:
        shutil.copytree(cpu_vllm.model_cache(), self.login.hub_cache(USER), symlinks=True)
        return self._given(cpu_vllm.MODEL)

    def sif(self) -> Path:
        """The scripted image as a file. With no /dev/fuse here, an ordinary user must unpack it to run it."""
        path = self.login.folder / "scripted-v0.33.0.sif"
        if not path.exists():
            self.admin("apptainer", "-q", "build", path, scripted_sandbox())
        return path

    def reset(self) -> None:
        for user in USERS:
            self.admin("scancel", "--user", user)
        wait_until(lambda: not self.admin("squeue", "-h"), "the jobs to end")
        self._await_nodes()
        self.login.reset()
        self._lay_out()

    def _given(self, model: str) -> str:
        self.admin("chown", "-R", f"{USER}:", self.home)
        return model

    def _lay_out(self) -> None:
        self.login.set_gpus(Gpus(count=0))
        self.login.path("/usr/bin/amd-smi").unlink()
        for host in (self.login, *self.nodes):
            host.path("/usr/bin/singularity").unlink(missing_ok=True)
            rootfs.write_program(host.path("/usr/bin/apptainer"), _WRAPPER)
        for node in self.nodes:
            node.set_gpus(GPUS)

    def _start(self) -> None:
        self.state.mkdir()
        self._lay_out()
        key, minors = os.urandom(128), range(128, 128 + 8 * GPUS.count, 8)
        files = {
            "slurm.conf": _SETTINGS.format(state=self.state),
            "gres.conf": "".join(f"Name=gpu Type=mi300x File=/dev/dri/renderD{minor}\n" for minor in minors),
        }
        for host in (self.login, *self.nodes):
            for name, text in files.items():
                rootfs.inside(host.path("/etc/slurm"), name).write_text(text)
            host.path("/etc/passwd").write_text(self.login.path("/etc/passwd").read_text())
            # An ordinary user may mount a /proc only where one is whole, and the rig covers parts of its own.
            host.output("sh", "-c", "mkdir -m 700 /run/whole && mount --mkdir -t proc proc /run/whole/proc")
            key_file = rootfs.inside(host.path("/run/munge"), "key")
            key_file.touch(0o600)
            key_file.write_bytes(key)
            munged = ["munged", "--foreground", "--force", "--key-file=/run/munge/key", "--seed-file=/run/munge/seed"]
            host.daemon("munged", munged, host.path("/run/munge/munge.socket.2").exists)
        self.login.daemon("slurmctld", ["slurmctld", "-D"], lambda: self.login.run(["scontrol", "ping"]).code == 0)
        for node in self.nodes:
            node.daemon("slurmd", ["slurmd", "-D"], lambda: True)
        self._await_nodes()

    def _await_nodes(self) -> None:
        wait_until(lambda: self.admin("sinfo", "-h", "-p", "gpu", "-o", "%D %t") == "2 idle", "Slurm's nodes", 120)


def scripted_sandbox() -> Path:
    def build(folder: Path) -> None:
        with tarfile.open(fileobj=BytesIO(scripted.layers()[0])) as layer:
            layer.extraction_filter = lambda member, _: member
            layer.extractall(folder)
        _make_sandbox(folder, scripted.ENV)

    return cached(f"sandbox-{scripted.archive().parent.name}", build)


def vllm_sandbox() -> Path:
    """The CPU image's files, by hard links."""

    def build(folder: Path) -> None:
        rootfs.output("cp", "-al", f"{cpu_vllm.tree()}/.", folder)
        _make_sandbox(folder, cpu_vllm.ENV)

    return cached(f"sandbox-vllm-cpu-v{cpu_vllm.VERSION}", build)


def _make_sandbox(root: Path, env: dict[str, str]) -> None:
    """Apptainer writes the files that it wants beside an image's own, here for an image of nothing but a shell."""
    bare, built = root / "bare", root / "built"
    rootfs.add_base(bare)
    (root / "image.tar").write_bytes(rootfs.image_archive("rig/bare:1", [rootfs.layer_of_folder(bare)], env))
    command = [APPTAINER, "-q", "build", "--disable-cache", "--sandbox", built, f"docker-archive:{root}/image.tar"]
    rootfs.output("unshare", "--net", *command, env={"PATH": "/usr/bin:/bin", "HOME": str(bare)})
    for entry in (*built.iterdir(), *(built / "etc").iterdir()):
        if not os.path.lexists(place := root / entry.relative_to(built)):
            entry.rename(place)
    (root / "image.tar").unlink()
    for folder in (bare, built):
        shutil.rmtree(folder)
