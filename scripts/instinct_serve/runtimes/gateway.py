"""A stack's gateway, in terms that every runtime and export shares: nginx, and the table that it routes by."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field

from instinct_serve.errors import Refusal
from instinct_serve.files import source
from instinct_serve.planning.container import url_host
from instinct_serve.planning.stack.routes import Route, models_of

ROUTES_FORMAT = 1
ROUTES_FILE = "/tmp/gateway/routes.json"
USER = 65534  # nobody
# The first table comes from the environment. Later ones are written over it, and outlast a restart.
START = (
    'umask 077; mkdir -p /tmp/gateway; cd /tmp/gateway || exit; printf %s "$GATEWAY_CONF" >nginx.conf; '
    'printf %s "$GATEWAY_JS" >gateway.js; [ -s routes.json ] || printf %s "$GATEWAY_ROUTES" >routes.json; '
    "exec nginx -e stderr -c /tmp/gateway/nginx.conf"
)


@dataclass(frozen=True)
class Table:
    """With no key here or in the gateway's environment, it refuses every request."""

    routes: Mapping[str, Route] = field(default_factory=dict)
    origins: tuple[str, ...] = ()
    key: str | None = field(default=None, repr=False)

    def to_text(self) -> str:
        services = {name: asdict(route) for name, route in self.routes.items()}
        stored = {"format": ROUTES_FORMAT, "key": self.key, "origins": self.origins, "services": services}
        return json.dumps(stored | {"models": models_of(self.routes)})


def table_from(text: str) -> Table:
    stored = json.loads(text)
    if stored["format"] != ROUTES_FORMAT:
        raise Refusal("usage", "The gateway was set up by a newer release.", fix="Upgrade this tool.")
    routes = {
        name: Route(one["address"], tuple(one["names"]), one["max_model_len"], one["key"])
        for name, one in stored["services"].items()
    }
    return Table(routes, tuple(stored["origins"]), stored["key"])


def environment(address: str, port: int, table: Table, by_name: Sequence[tuple[str, int]] = ()) -> dict[str, str]:
    """`table` must hold no key. `by_name` are services that nginx must look up as it starts."""
    upstreams = " ".join(f"upstream {name} {{ server {name}:{number}; }}" for name, number in by_name)
    conf = source("runtimes/gateway.conf").replace("@LISTEN@", f"{url_host(address)}:{port}")
    return {
        "GATEWAY_CONF": conf.replace("    @UPSTREAMS@\n", f"    {upstreams}\n" * bool(upstreams)),
        "GATEWAY_JS": source("runtimes/gateway.js"),
        "GATEWAY_ROUTES": table.to_text(),
    }
