"""A team with a stack file, on a rig host."""

import json
from dataclasses import dataclass

import requests
import yaml

from rig import gateway, scripted
from serving.support import MODEL, User, containers, inspected

EMBEDDER, RERANKER = "acme/Tiny-Embed", "acme/Tiny-Rerank"
CHAT = {"model": MODEL}
EMBED = {"model": EMBEDDER, "task": "embed"}
RERANK = {"model": RERANKER, "task": "rerank"}
GATEWAY = {"port": 8080, "image": gateway.IMAGE}


def cache_models(host, user="root"):
    cache = host.hub_cache(user)
    scripted.cache_checkpoint(cache, MODEL)
    for model, architecture in ((EMBEDDER, "BertModel"), (RERANKER, "BertForSequenceClassification")):
        files = scripted.checkpoint_files(architectures=[architecture], model_type="bert", id2label={"0": "LABEL_0"})
        scripted.cache_checkpoint(cache, model, files)


def behaving(*rules):
    """A chat service whose scripted server follows these rules."""
    return {**CHAT, "env": {"SCENARIO": json.dumps(rules)}}


@dataclass
class Team:
    user: User

    @property
    def host(self):
        return self.user.host

    def write(self, services, **top):
        stack = {"format": 1, "name": "team", "image": scripted.IMAGE, **top, "services": services}
        path = self.host.home(self.user.login) / "stack.yaml"
        path.write_text(yaml.safe_dump(stack, sort_keys=False))
        return path

    def apply(self, services, *flags, code=0, **top):
        return self.user.run("apply", self.write(services, **top), "--yes", *flags, code=code)

    def started(self):
        """What tells each container's start from any other."""
        return {name: inspected(self.host, name)["State"]["StartedAt"] for name in containers(self.host)}


def actions(result):
    return {one["service"]: one["action"] for one in result["services"]}


def service(result, name):
    return next(one for one in result["services"] if one["service"] == name)


class Caller:
    """Calls the gateway of an applied stack."""

    def __init__(self, host, result):
        self.url, self.key = host.url(result["gateway"]["port"]), result["gateway"]["api_key"]

    def send(self, method, path, headers=None, **options):
        with requests.Session() as session:
            session.trust_env = False
            headers = {"Authorization": f"Bearer {self.key}"} if headers is None else headers
            return session.request(method, self.url + path, headers=headers, timeout=300, **options)

    def post(self, path, headers=None, **body):
        return self.send("POST", path, headers, json=body)

    def ask(self, model="chat", headers=None):
        return self.post("/v1/completions", headers, model=model, prompt="The capital of France is")

    def answer(self, model="chat"):
        reply = self.ask(model)
        return reply.json()["choices"][0]["text"] if reply.ok else reply.status_code

    def models(self):
        return {card["id"] for card in self.send("GET", "/v1/models").json()["data"]}
