"""Scores the columns on stdin through other projects' clients, in their default settings: `PORT < columns.json`.

It runs in build/clients, since they pin versions of their own.
"""

import asyncio
import json
import sys

import kserve
import numpy as np
import tritonclient.http as triton

ADDRESS = f"127.0.0.1:{sys.argv[1]}"
COLUMNS = json.load(sys.stdin)


def arrays(metadata):
    for described in metadata["inputs"]:
        kind = object if described["datatype"] == "BYTES" else np.float64
        yield described["name"], described["datatype"], np.array(COLUMNS[described["name"]], kind)


def through_triton(metadata):
    inputs = []
    for name, datatype, array in arrays(metadata):
        inputs.append(triton.InferInput(name, [len(array), 1], datatype))
        inputs[-1].set_data_from_numpy(array[:, None])
    return client.infer("model", inputs).as_numpy("predictions").tolist()


async def through_kserve(metadata):
    inputs = []
    for name, datatype, array in arrays(metadata):
        inputs.append(kserve.InferInput(name, [len(array)], datatype))
        inputs[-1].set_data_from_numpy(array)
    rest = kserve.InferenceRESTClient(kserve.RESTConfig(protocol="v2"))
    url = f"http://{ADDRESS}"
    assert (
        await rest.is_server_live(url) and await rest.is_server_ready(url) and await rest.is_model_ready(url, "model")
    )
    reply = await rest.infer(url, kserve.InferRequest("model", inputs), model_name="model")
    return reply.outputs[0].as_numpy().tolist()


client = triton.InferenceServerClient(ADDRESS)
assert client.is_server_live() and client.is_server_ready() and client.is_model_ready("model")
assert "binary_tensor_data" in client.get_server_metadata()["extensions"]
metadata = client.get_model_metadata("model")
print(json.dumps({"triton": through_triton(metadata), "kserve": asyncio.run(through_kserve(metadata))}))
