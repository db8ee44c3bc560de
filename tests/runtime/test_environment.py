import os
import re

import pytest

from oarlock import ConfigError
from oarlock.runtime import environment
from oarlock.runtime.environment import Cluster
from oarlock.transport import deadlines

TORCHRUN = "RANK=3 WORLD_SIZE=4 MASTER_ADDR=head MASTER_PORT=29500 LOCAL_RANK=1"
PADDLE = "PADDLE_PSERVERS_IP_PORT_LIST=a:1,b:2 PADDLE_TRAINERS_NUM=3"
SLURM = "SLURM_PROCID=5 SLURM_NTASKS=8 SLURM_LOCALID=1 SLURM_JOB_ID=2 SLURM_STEP_NODELIST=gpu[07-09,12],cpu1"


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ("", Cluster()),
        ("POD_IP=a OARLOCK_SERVERS=a:1,[::1]:2", Cluster(servers=["a:1", "[::1]:2"])),
        ("OARLOCK_WORKERS=2 OARLOCK_INDEX=1 OARLOCK_MASTER=m:5 " + TORCHRUN, Cluster(workers=2, index=1, master="m:5")),
        (f"{TORCHRUN} {SLURM}", Cluster(workers=4, index=3, master="head:29500", local_index=1)),
        (SLURM, Cluster(workers=8, index=5, master="gpu07:20032", local_index=1)),
        (SLURM + " MASTER_ADDR=h MASTER_PORT=9", Cluster(workers=8, index=5, master="h:9", local_index=1)),
        (SLURM + " ENVIRONMENT=BATCH", Cluster()),
        (SLURM + " ENVIRONMENT=BATCH SLURM_STEP_ID=-5 MASTER_ADDR=h", Cluster()),
        (
            SLURM + " ENVIRONMENT=BATCH SLURM_STEP_ID=1",
            Cluster(workers=8, index=5, master="gpu07:20033", local_index=1),
        ),
        ("SLURM_PROCID=0 SLURM_STEP_ID=4294967290", Cluster()),
        (PADDLE + " TRAINING_ROLE=TRAINER PADDLE_TRAINER_ID=2", Cluster(workers=3, index=2, servers=["a:1", "b:2"])),
        (
            PADDLE + " TRAINING_ROLE=PSERVER POD_IP=b PADDLE_PORT=2",
            Cluster(workers=3, index=1, servers=["a:1", "b:2"], role="server"),
        ),
        (
            "PADDLE_TRAINERS_NUM=2 PADDLE_TRAINER_ID=1 PADDLE_TRAINER_ENDPOINTS=a:1,b:1",
            Cluster(workers=2, index=1, master="a:1"),
        ),
        (
            "TRAINING_ROLE=TRAINER PADDLE_TRAINERS_NUM=2 PADDLE_TRAINER_ID=1 PADDLE_TRAINER_ENDPOINTS=a:1,b:1",
            Cluster(workers=2, index=1, master="a:1"),
        ),
        ("RANK=0", "not WORLD_SIZE, MASTER_ADDR, MASTER_PORT"),
        ("MASTER_ADDR=head", "not RANK"),
        ("OARLOCK_INDEX=0", "not OARLOCK_WORKERS"),
        ("OARLOCK_MASTER=m:1", "not OARLOCK_WORKERS"),
        ("OARLOCK_WORKERS=2 OARLOCK_INDEX=0", "OARLOCK_MASTER"),
        ("TRAINING_ROLE=TRAINER PADDLE_TRAINERS_NUM=2 PADDLE_TRAINER_ID=0", "not PADDLE_PSERVERS_IP_PORT_LIST"),
        (PADDLE, "not TRAINING_ROLE"),
        (PADDLE + " TRAINING_ROLE=PSERVER POD_IP=c PADDLE_PORT=2", "give c:2"),
        (PADDLE + " TRAINING_ROLE=HETER_TRAINER", "TRAINER and PSERVER"),
        ("SLURM_PROCID=1", "not SLURM_NTASKS"),
        ("SLURM_PROCID=1 SLURM_NTASKS=2", "no node list"),
        (TORCHRUN.replace("RANK=3", "RANK=4"), "no worker 4 among 4"),
        (TORCHRUN.replace("=4", "=four"), "WORLD_SIZE is 'four'"),
        ("OARLOCK_SERVERS=a", "'a' is not an address"),
        ("OARLOCK_SERVERS=a:1,a:1", "listed twice"),
    ],
)
def test_the_environment_gives_a_cluster_or_says_what_is_missing(monkeypatch, variables, expected):
    monkeypatch.setattr(os, "environ", dict(pair.split("=") for pair in variables.split()))
    if isinstance(expected, Cluster):
        assert environment.current() == expected
    else:
        with pytest.raises(ConfigError, match=re.escape(expected)):
            environment.current()


def test_a_users_choice_of_interface_is_kept(monkeypatch):
    monkeypatch.setattr(os, "environ", {"GLOO_SOCKET_IFNAME": "mine"})
    environment.use_interface("eth1", nccl=True)
    assert os.environ == {"GLOO_SOCKET_IFNAME": "mine", "NCCL_SOCKET_IFNAME": "=eth1"}


@pytest.mark.parametrize("text", ["0", "5m", "nan"])
def test_a_bad_timeout_is_refused(monkeypatch, text):
    monkeypatch.setenv("OARLOCK_TIMEOUT", text)
    with pytest.raises(ConfigError, match="OARLOCK_TIMEOUT"):
        deadlines.timeout()
