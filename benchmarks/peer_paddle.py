"""The click job on Paddle 2.6.2: one server, and one asynchronous trainer with two threads. Prints one line of JSON.

    build/paddle/bin/python benchmarks/peer_paddle.py {train,load} FOLDER [WIDTH...]

Its rows are in memory before the clock of `train` starts. Its server listens on every interface, so the job gets
a network namespace of its own, through `unshare` and `ip`.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from measuring import resident

BATCH = 1024
DIM = 16
SLOTS = 26
THREADS = 2
PORT = 36011
CLUSTER = {
    "PADDLE_PSERVERS_IP_PORT_LIST": f"127.0.0.1:{PORT}",
    "PADDLE_TRAINERS_NUM": "1",
    "PADDLE_TRAINER_ID": "0",
    "PADDLE_WITH_GLOO": "0",
    "POD_IP": "127.0.0.1",
    "OMP_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
}


def play(task, folder, hidden):
    import paddle
    from paddle import static
    from paddle.distributed import fleet

    paddle.enable_static()
    fleet.init()
    label = static.data("label", [None, 1], "int64")
    dense = static.data("dense", [None, 13], "float32")
    slots = [static.data(f"C{k + 1}", [None, 1], "int64", lod_level=1) for k in range(SLOTS)]
    rows = [static.nn.sparse_embedding(slot, [1, DIM], param_attr=paddle.ParamAttr(name="table")) for slot in slots]
    layer = paddle.concat([*(row.reshape([-1, DIM]) for row in rows), dense], 1)
    for width in hidden:
        layer = static.nn.fc(layer, width, activation="relu")
    entropy = paddle.nn.functional.binary_cross_entropy_with_logits
    loss = entropy(static.nn.fc(layer, 1), label.astype("float32"), reduction="none").mean()
    adagrad = {"name": "SparseAdaGradSGDRule", "adagrad": {"learning_rate": 0.05, "weight_bounds": [-10.0, 10.0]}}
    strategy = fleet.DistributedStrategy()
    strategy.a_sync = True
    strategy.sparse_table_configs = {"table": {"accessor": {"embed_sgd_param": adagrad, "embedx_sgd_param": adagrad}}}
    fleet.distributed_optimizer(paddle.optimizer.Adam(0.001), strategy).minimize(loss)
    if fleet.is_server():
        fleet.init_server()
        fleet.run_server()
        return

    executor = static.Executor(paddle.CPUPlace())
    executor.run(static.default_startup_program())
    fleet.init_worker()
    data = paddle.distributed.InMemoryDataset()
    data.init(batch_size=BATCH, thread_num=THREADS, use_var=[label, dense, *slots], pipe_command="cat")
    data.set_filelist(sorted(map(str, (folder / "train").iterdir())))
    before = resident()
    start = time.perf_counter()
    data.load_into_memory()
    count = data.get_memory_data_size()
    result = {"grown": resident() - before, "process": resident()}
    if task == "train":
        result = {}
        start = time.perf_counter()
        executor.train_from_dataset(static.default_main_program(), data)
    Path("result.json").write_text(json.dumps({"speed": count / (time.perf_counter() - start), **result}))
    fleet.stop_worker()


def supervise(command):
    """Paddle leaves files where it runs, and its trainer may crash on its way out."""
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    with tempfile.TemporaryDirectory() as scratch:

        def start(role, port, **streams):
            environment = os.environ | CLUSTER | {"TRAINING_ROLE": role, "PADDLE_PORT": str(port)}
            return subprocess.Popen(command, env=environment, cwd=scratch, stdout=subprocess.DEVNULL, **streams)

        server = start("PSERVER", PORT, stderr=subprocess.DEVNULL)
        trainer = start("TRAINER", PORT + 1)
        try:
            trainer.wait(1800)
        finally:
            server.kill()
            trainer.kill()
        print(Path(scratch, "result.json").read_text())


if __name__ == "__main__":
    task, folder, *hidden = sys.argv[1:]
    again = [sys.executable, str(Path(__file__).resolve()), task, str(Path(folder).resolve()), *hidden]
    if "TRAINING_ROLE" in os.environ:
        play(task, Path(folder), [*map(int, hidden)])
    elif "IN_NAMESPACE" in os.environ:
        supervise(again)
    else:
        os.execvpe("unshare", ["unshare", "--map-root-user", "--net", *again], os.environ | {"IN_NAMESPACE": "1"})
