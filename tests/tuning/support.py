"""The scripted image with a `bench serve` (scripted_bench.py)."""

from pathlib import Path

from rig import rootfs, scripted

IMAGE = "rig/benched:v0.33.0"
LOAD = ("--concurrency", "4", "--input-len", "32", "--output-len", "8", "--rounds", "1")


def add_image(host, scratch: Path) -> None:
    program = rootfs.inside(scratch / "root", "opt/bench/vllm")
    rootfs.write_program(program, Path(__file__).with_name("scripted_bench.py").read_text())
    layers = [*scripted.layers(), rootfs.layer_of_folder(scratch / "root")]
    archive = rootfs.image_archive(IMAGE, layers, {"PATH": f"/opt/bench:{scripted.ENV['PATH']}"})
    (scratch / "image.tar").write_bytes(archive)
    host.docker("load", "--input", scratch / "image.tar")
