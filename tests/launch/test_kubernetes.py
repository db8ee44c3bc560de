import itertools
import os
import subprocess
import warnings

import pytest
import yaml
from hypothesis import example, given, strategies
from processes import finish, oarlock, started
from typer.main import get_command

from oarlock import ConfigError, cli
from oarlock.launch.kubernetes import Deployment, to_yaml

with warnings.catch_warnings():
    warnings.simplefilter("ignore", DeprecationWarning)
    import kubernetes_validate

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:kubernetes_validate")
PLAIN = {"name": "ctr", "image": "example.com/ctr:1", "command": ["train", "job.toml"], "workers": 3, "servers": 2}


def rendered(**changes):
    return {each["kind"]: each for each in yaml.safe_load_all(Deployment(**PLAIN | changes).render())}


def validate(manifest):
    kubernetes_validate.validate(manifest, kubernetes_validate.latest_version(), strict=True)


def container(manifest):
    return manifest["spec"]["template"]["spec"]["containers"][0]


@pytest.mark.parametrize("changes", [{}, {"servers": 0, "workers": 1, "gpus": 1, "claim": "data", "namespace": "ads"}])
def test_manifests_match_the_kubernetes_schema(changes):
    manifests = rendered(**changes)
    assert len(manifests) == (7 if changes else 9)
    for manifest in manifests.values():
        validate(manifest)
    container(manifests["Job"])["misspelt"] = 1
    with pytest.raises(kubernetes_validate.ValidationError):
        validate(manifests["Job"])


def test_names_ports_and_labels_fit_together():
    manifests = rendered()
    job, servers, service = (manifests[kind] for kind in ("Job", "StatefulSet", "Service"))
    domain, port = service["metadata"]["name"], container(servers)["livenessProbe"]["httpGet"]["port"]
    assert job["spec"]["template"]["spec"]["subdomain"] == servers["spec"]["serviceName"] == domain
    variables = {variable["name"]: variable.get("value") for variable in container(job)["env"]}
    assert variables["OARLOCK_SERVERS"].split(",") == [
        f"{servers['metadata']['name']}-{k}.{domain}:{port}" for k in (0, 1)
    ]
    selectors = [service["spec"]["selector"], manifests["NetworkPolicy"]["spec"]["podSelector"]["matchLabels"]]
    for selector, workload in itertools.product(selectors, (job, servers)):
        assert selector.items() <= workload["spec"]["template"]["metadata"]["labels"].items()

    def parsed(manifest):
        name, *arguments = (word.replace("$(NODE_RANK)", "2") for word in container(manifest)["args"])
        return get_command(cli.app).commands[name].make_context(name, arguments).params

    assert parsed(servers)["listen"] == f"0.0.0.0:{port}"
    assert [parsed(job)[key] for key in ("nnodes", "node_rank")] == [3, 2]
    assert parsed(job)["master"].startswith(f"{job['metadata']['name']}-0.{domain}:")


def test_a_users_text_stays_text():
    awkward = ["a b.py", "--flag", "$(OARLOCK_TOKEN)", "x\n---\nkind: Pod", "1e3", "y", "no"]
    text = oarlock("k8s", "--workers", 1, "launch", *awkward).stdout
    (job,) = (each for each in yaml.safe_load_all(text) if each["kind"] == "Job")
    assert container(job)["args"][-7:] == [word.replace("$", "$$") for word in awkward]
    assert '- "1e3"' in text and '- "y"' in text


TEXT = strategies.text(max_size=8)
TREES = strategies.recursive(
    TEXT | strategies.integers() | strategies.booleans(),
    lambda inner: strategies.lists(inner, max_size=3) | strategies.dictionaries(TEXT, inner, max_size=3),
    max_leaves=8,
)


@given(strategies.lists(strategies.dictionaries(TEXT, TREES, max_size=3), max_size=2))
@example(
    [{"On": ["null", "Off", "TRUE", "no\n", "~", "", "a: b", "a #b", '"\\', "\x85\u2028\ufeff\t北京😀", [[], {}]]}]
)
def test_a_yaml_parser_reads_back_what_was_written(documents):
    assert list(yaml.safe_load_all(to_yaml(documents))) == documents


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"name": "My_Job"}, "--name"),
        ({"namespace": "a\nb"}, "--namespace"),
        ({"memory": "8GB"}, "--memory"),
        ({"user": "me"}, "--user"),
        ({"replicas": 2, "servers": 1}, "add --servers 2"),
        ({"replicas": 2, "claim": "data", "command": ["serve", "model"]}, "--workers counts"),
        ({"workers": 0}, "1 or more workers"),
        ({"command": ["python", "x.py"]}, "launch SCRIPT"),
        ({"command": ["train", "job.toml", "--servers=2"]}, "leave --servers=2 out"),
    ],
)
def test_what_kubernetes_would_refuse_is_refused_here(changes, message):
    with pytest.raises(ConfigError, match=message):
        Deployment(**PLAIN | changes)


def test_a_new_volume_is_waited_for_unless_it_cannot_be_written(tmp_path):
    assert "initContainers" not in rendered(claim="data")["Job"]["spec"]["template"]["spec"]
    pod = rendered(user="1000:100")["Job"]["spec"]["template"]["spec"]
    assert [pod["securityContext"][key] for key in ("runAsUser", "runAsGroup", "fsGroup")] == [1000, 100, 100]
    (files,) = pod["initContainers"]
    command = [*files["command"], files["args"][0].replace("$$", "$")]
    with started(command, tmp_path) as waiting:
        assert "waiting" in waiting.stdout.readline() and waiting.poll() is None
        (tmp_path / ".ready").touch()
        finish(waiting)
    tmp_path.chmod(0o555)
    other = {"user": 10001} if os.geteuid() == 0 else {}
    refused = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=60, check=False, **other)
    assert refused.returncode == 1 and f"--user {os.geteuid()}:{tmp_path.stat().st_gid}" in refused.stdout


def test_a_served_model_is_reachable_beside_the_job_that_writes_it():
    manifests = rendered(command=["serve", "exports", "--workers", "4"], claim="ctr")
    for manifest in manifests.values():
        validate(manifest)
    labels = manifests["Deployment"]["spec"]["template"]["metadata"]["labels"]
    assert manifests["Service"]["spec"]["selector"] == labels
    assert not rendered()["NetworkPolicy"]["spec"]["podSelector"]["matchLabels"].items() <= labels.items()
    name, *arguments = container(manifests["Deployment"])["args"]
    listen = get_command(cli.app).commands[name].make_context(name, arguments).params["listen"]
    assert listen == f"0.0.0.0:{manifests['Service']['spec']['ports'][0]['port']}"
    with pytest.raises(ConfigError, match="--claim"):
        rendered(command=["serve", "exports"])
