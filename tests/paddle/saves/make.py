"""Train a few steps on Paddle 2.6.2's parameter server and save its table.

    unshare --net python make.py OUT sparse|ctr|double RULE [SAVE_MODE]

It needs `pip install paddlepaddle==2.6.2 protobuf==4.25.3 'numpy<2' setuptools`, and root for the namespace.
OUT/pulled.json holds the vectors that Paddle itself then looks up, and the shows and clicks that it was fed.
Each folder here is its output, named after its arguments. All but one have lost their dense table, 001.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

DIM = 4
IDS = [3, 7, 12, 1001, 2**40 + 5, 2**63 - 1, 2**63 + 9, 2**64 - 2]
CLUSTER = {"PADDLE_PSERVERS_IP_PORT_LIST": "127.0.0.1:36011", "PADDLE_TRAINERS_NUM": "1", "POD_IP": "127.0.0.1"}


def play(out, accessor, rule, mode="0"):
    import time

    import numpy as np
    import paddle
    from paddle import static
    from paddle.distributed import fleet

    paddle.enable_static()
    fleet.init()
    show, click, slot = (static.data(name, [None, 1], "int64", lod_level=0) for name in ("show", "click", "ids"))
    counts = [paddle.cast(show, "float32"), paddle.cast(click, "float32")]
    entry = paddle.distributed.ShowClickEntry(*(count.name for count in counts))
    width = DIM if accessor == "sparse" else DIM + 2  # The other accessors put the counts first.
    vectors = static.nn.sparse_embedding(slot, [1, width], entry=entry, param_attr=paddle.ParamAttr(name="emb"))
    vectors = vectors.reshape([-1, width])
    inputs = vectors
    if accessor != "sparse":
        inputs = static.nn.continuous_value_model(vectors, paddle.concat(counts, 1), use_cvm=True)
    loss = paddle.nn.functional.binary_cross_entropy_with_logits(static.nn.fc(inputs, 1), counts[1])
    strategy = fleet.DistributedStrategy()
    strategy.a_sync = True
    options = {"optimizer": rule, "shard_num": 2, "embedx_threshold": 2}
    options["embedx_dim"] = DIM - 1
    options["accessor_class"] = "DownpourCtrDoubleAccessor" if accessor == "double" else "DownpourCtrAccessor"
    table = {f"sparse_{key}": value for key, value in options.items()}
    strategy.fleet_desc_configs = {"emb": table, "use_cvm": accessor != "sparse"}
    fleet.distributed_optimizer(paddle.optimizer.Adam(1e-3), strategy).minimize(loss)
    if fleet.is_server():
        fleet.init_server()
        fleet.run_server()
        return
    executor = static.Executor(paddle.CPUPlace())
    executor.run(static.default_startup_program())
    fleet.init_worker()

    def step(ids, shows, clicks):
        feed = {"ids": np.array(ids, np.uint64).view(np.int64), "show": np.array(shows), "click": np.array(clicks)}
        found = executor.run(feed={name: column[:, None] for name, column in feed.items()}, fetch_list=[vectors])
        time.sleep(0.3)  # Pushes are asynchronous.
        return found[0][:, -DIM:].tolist()

    fed = {id: [0, 0] for id in IDS}
    # The first ids are shown too seldom to earn a vector. No batch has only one row: Paddle did not count those.
    for first in range(len(IDS) - 1):
        ids = IDS[first:]
        clicks = [(id + first) % 2 for id in ids]
        step(ids, [1] * len(ids), clicks)
        for id, clicked in zip(ids, clicks, strict=True):
            fed[id] = [fed[id][0] + 1, fed[id][1] + clicked]
    fleet.save_persistables(executor, out, mode=int(mode))
    pulled = zip(IDS, step(IDS, [1] * len(IDS), [0] * len(IDS)), strict=True)
    rows = {id: {"weight": weight, "shows": fed[id][0], "clicks": fed[id][1]} for id, weight in pulled}
    Path(out, "pulled.json").write_text(json.dumps(rows) + "\n")
    fleet.stop_worker()


if "TRAINING_ROLE" in os.environ:
    play(*sys.argv[1:])
else:
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    command, shared = [sys.executable, *sys.argv], os.environ | CLUSTER | {"PADDLE_TRAINER_ID": "0"}
    with subprocess.Popen(command, env=shared | {"TRAINING_ROLE": "PSERVER", "PADDLE_PORT": "36011"}) as server:
        try:
            subprocess.run(command, env=shared | {"TRAINING_ROLE": "TRAINER", "PADDLE_PORT": "36021"}, timeout=40)
        finally:
            server.kill()
