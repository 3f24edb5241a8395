"""Ask the login node about a plan before the yes: Slurm's verdict and expected start, and the image."""

import re
from collections.abc import Iterator
from dataclasses import replace

from instinct_serve.errors import Refusal
from instinct_serve.files import bundled
from instinct_serve.hardware import GIB
from instinct_serve.hosts.readout import Part
from instinct_serve.planning.container import container_of
from instinct_serve.planning.facts import Facts
from instinct_serve.planning.plan import Plan
from instinct_serve.recipes.references import is_image_path
from instinct_serve.runtimes.slurm.commands import batch_of, image_file
from instinct_serve.runtimes.slurm.endings import rejection
from instinct_serve.runtimes.slurm.looks import moment
from instinct_serve.runtimes.slurm.scripts import assignments, shell_files
from instinct_serve.shell import Shell


def tried(plan: Plan, facts: Facts, shell: Shell) -> Plan:
    missing = facts.hosts[0].missing_files(facts.checkpoint_if_readable(plan.spec.model))
    download_gb = sum(size for _, size in missing) / GIB
    node, batch = plan.nodes[0], batch_of(plan.nodes[0])
    settings = {
        "image": image_file(plan.spec.image, node),
        "hub_cache": node.hub_cache,
        "modules": list(batch.modules),
        "secret_names": list(container_of(plan, 0).secret_names),
        "options": [f"--job-name={plan.name}", *batch.sbatch_options],
        "asks_slurm": "1" * (plan.explanation.downtime_s is None),  # a change stays in its job
    }
    script = "\n".join([*assignments(settings), shell_files("site", "trial")])
    return judged(plan, Part(shell.run(["bash", "-c", script], timeout=120).stdout), download_gb)


def judged(plan: Plan, said: Part, download_gb: float) -> Plan:
    node = plan.nodes[0]
    start = re.search(r"to start at (\d{9,})", said.text)
    batch = replace(batch_of(node), expected_start=moment(int(start[1])) if start else "")
    plan = plan.with_placement(nodes=(replace(node, batch=batch, lacks_image=not said.value("image")),))
    refusals = list(_refusals(plan, said))
    if refusals and not plan.placement.force:
        refusals[0].known |= plan.to_dict()
        raise refusals[0]
    return plan.noting(*(f"Forced: {one.message}" for one in refusals), *_warnings(plan, said, download_gb))


def _refusals(plan: Plan, said: Part) -> Iterator[Refusal]:
    image, disk, lacks_image = plan.spec.image, said.disk(), plan.nodes[0].lacks_image
    if said.value("code") not in (None, "0"):
        found = rejection(said.values("sbatch"))
        yield Refusal(found.cause, found.message, found.fix)
    if (why := said.value("modules")) is not None:
        yield Refusal("module_failed", f"A --module cannot be loaded: {why[:300]}", "See `module avail` for names.")
    if lacks_image and is_image_path(image):
        yield Refusal("file_not_found", f"The login node has no {image} that you can read.", "Correct --image.")
    elif lacks_image and not said.value("apptainer"):
        fix = "Name its module with --module, or give --image a .sif file that is there already."
        yield Refusal(
            "slurm_unavailable", "The login node has neither apptainer nor singularity to convert the image.", fix
        )
    elif lacks_image:
        least, fix = bundled("host_checks")["disk_gb"]["image_least"] * ("rocm" in image), "Give another --image-dir."
        if not said.value("writable"):
            yield Refusal("download_failed", f"You cannot write to {said.value('disk_path')}.", fix)
        if disk and disk.free_gb < least:
            yield Refusal("disk_full", f"{disk.path} has {disk.free_gb:.1f} GiB free, too little for the image.", fix)


def _warnings(plan: Plan, said: Part, download_gb: float) -> Iterator[str]:
    def is_at_home(name: str) -> bool:
        return (said.value(f"real_{name}") or "").startswith(f"{said.value('real_home')}/")

    ample, disk = bundled("host_checks")["disk_gb"]["image_ample"], said.disk()
    if plan.nodes[0].lacks_image and (is_at_home("image") or (disk and disk.free_gb < ample)):
        where = "in your home folder, whose quota may be smaller" if is_at_home("image") else "more than is free"
        yield f"Converting the image can take {ample} GiB, {where}. --image-dir names another folder."
    if download_gb >= 1 and is_at_home("cache"):
        yield f"The weights take {download_gb:.0f} GiB of your home folder's quota. --hf-cache names another folder."
    if not (said.value("apptainer") or plan.nodes[0].lacks_image):
        yield "The login node has neither apptainer nor singularity. If the compute nodes need a module, give --module."
