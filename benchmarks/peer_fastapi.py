"""What a user would write in place of `oarlock serve`: a `Predictor` behind FastAPI. `peer_fastapi.py MODEL PORT`"""

import sys

import fastapi
import uvicorn

import oarlock

predictor = oarlock.Predictor(sys.argv[1])
app = fastapi.FastAPI()


@app.post("/predict")
def predict(columns: dict[str, list]):  # Not `async`, so that FastAPI runs requests on its threads.
    return {"predictions": predictor.predict(columns).tolist()}


uvicorn.run(app, host="127.0.0.1", port=int(sys.argv[2]), access_log=False)
