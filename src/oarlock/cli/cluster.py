"""Commands that start processes."""

from typing import Annotated

import typer

from oarlock.cli.options import Master, MaxRestarts, Nnodes, NodeRank, Profile, Replicas, Servers, Workers
from oarlock.runtime import environment


def launch(
    script: Annotated[str, typer.Argument(help="The Python script. Oarlock's options come before it.")],
    args: Annotated[list[str] | None, typer.Argument(help="Its arguments.")] = None,
    workers: Workers = 1,
    servers: Servers = 0,
    replicas: Replicas = 1,
    nnodes: Nnodes = 1,
    node_rank: NodeRank = 0,
    master: Master = None,
    max_restarts: MaxRestarts = 3,
    profile: Profile = False,
) -> None:
    """Run a script as this host's workers, beside its servers."""
    from oarlock.launch import Layout, supervise

    if profile:
        environment.ask_for_profile()
    layout = Layout(workers, servers, nnodes, node_rank, master, max_restarts, replicas)
    raise typer.Exit(supervise([script, *(args or [])], layout))


def server(
    listen: Annotated[str, typer.Option(metavar="HOST:PORT", help="Beyond loopback, OARLOCK_TOKEN must be set.")],
) -> None:
    """Run one parameter server. Workers find it through OARLOCK_SERVERS=host:port,..."""
    from oarlock.table.remote.server import serve

    serve(listen)


def doctor(
    workers: Workers = 1,
    nnodes: Nnodes = 1,
    node_rank: NodeRank = 0,
    master: Master = None,
    timeout: Annotated[float, typer.Option(min=1, help="Seconds to wait for the other hosts.")] = 60,
) -> None:
    """Explain why a cluster would not start. Run it on every host at once, as the job would be run."""
    from oarlock.launch import Layout
    from oarlock.launch.doctor import examine

    failed = False
    for finding in examine(Layout(workers, 0, nnodes, node_rank, master, max_restarts=0), timeout):
        print(f"{finding.level:4}  {finding.text}", flush=True)
        failed |= finding.level == "FAIL"
    raise typer.Exit(int(failed))


def k8s(
    command: Annotated[
        list[str] | None,
        typer.Argument(help="A `train`, `launch` or `serve` command. By default: train job.toml"),
    ] = None,
    name: Annotated[str, typer.Option(help="The job's name.")] = "oarlock",
    image: Annotated[str, typer.Option(help="An image with Oarlock installed; see the Dockerfile.")] = "oarlock",
    workers: Annotated[int, typer.Option(help="Worker pods.")] = 2,
    servers: Annotated[int, typer.Option(help="Server pods.")] = 1,
    replicas: Replicas = 1,
    namespace: Annotated[str | None, typer.Option(help="By default, kubectl's.")] = None,
    cpu: Annotated[str, typer.Option(help="Cores for each pod.")] = "4",
    memory: Annotated[str, typer.Option(help="Memory for each worker.")] = "8Gi",
    server_memory: Annotated[str, typer.Option(help="Memory for each server.")] = "16Gi",
    gpus: Annotated[int, typer.Option(help="NVIDIA GPUs for each worker pod.")] = 0,
    storage: Annotated[str, typer.Option(help="Size of the volume for data and checkpoints.")] = "100Gi",
    claim: Annotated[str | None, typer.Option(help="An existing PersistentVolumeClaim to use instead.")] = None,
    user: Annotated[str, typer.Option(metavar="UID[:GID]", help="Who pods run as, to write to the volume.")] = "10001",
) -> None:
    """Print Kubernetes manifests for a job. Paths are relative to its volume."""
    from oarlock.launch.kubernetes import Deployment

    deployment = Deployment(
        name=name, image=image, command=command or ["train", "job.toml"], workers=workers, servers=servers,
        namespace=namespace, cpu=cpu, memory=memory, server_memory=server_memory, gpus=gpus, storage=storage,
        claim=claim, user=user, replicas=replicas,
    )  # fmt: skip
    print(deployment.render(), end="")


def k8s_keeper(name: str) -> None:
    """What the keeper's pod runs, in the manifests of the job NAME."""
    from oarlock.launch.keeper import keep

    keep(name)
