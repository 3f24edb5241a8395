"""An image of this machine's own nginx and njs, which stands in for nginx's image. A rig host has no registry."""

import shutil
from pathlib import Path

from rig import rootfs
from rig.cache import cached
from rig.host import GpuHost
from rig.needs import need_program

IMAGE = "rig/nginx:debian"
_MODULE = Path("/usr/lib/nginx/modules/ngx_http_js_module.so")


def add_image(host: GpuHost) -> None:
    need_program("/usr/sbin/nginx", "nginx and libnginx-mod-http-js")
    host.docker("load", "--input", cached("nginx", _build) / "image.tar")


def _build(folder: Path) -> None:
    root = folder / "root"
    rootfs.add_base(root)
    rootfs.add_programs(root, "/usr/sbin/nginx")
    shutil.copy(_MODULE, rootfs.inside(root, _MODULE))
    rootfs.add_libraries(root, [_MODULE])
    layers = [rootfs.layer_of_folder(root)]
    (folder / "image.tar").write_bytes(rootfs.image_archive(IMAGE, layers, {"PATH": "/usr/local/bin:/usr/bin"}))
    shutil.rmtree(root)
