"""Score over HTTP with the newest export of examples/endless.py, and take each later one without a pause.

    pip install fastapi uvicorn
    python examples/serve.py runs/endless/exports
    curl localhost:8000/predict --json '{"user": [3, 4], "item": [7, 7], "price": [9.5, null]}'

It listens on this host only, and has no authentication.
"""

import contextlib
import logging
import sys
import threading
from pathlib import Path

import fastapi
import uvicorn

import oarlock

MODULE = f"{Path(__file__).with_name('endless.py')}:Net"


def listed(exports):
    """Oldest first. An export that is still being written has a name that begins with a dot."""
    return sorted(Path(exports).glob("[!.]*"))


def make_app(exports, module=MODULE, every=5.0):
    if not listed(exports):
        sys.exit(f"there is no export in {exports} yet")
    current, stopped = listed(exports)[-1], threading.Event()
    predictor = oarlock.Predictor(current, module)

    def follow():
        nonlocal current
        while not stopped.wait(every):
            for export in [export for export in listed(exports) if export > current]:
                try:
                    predictor.update(export)
                    current = export
                except oarlock.OarlockError as error:  # A mended copy, or the next base, will put it right.
                    logging.warning("still serving %s: %s", current.name, error)

    @contextlib.asynccontextmanager
    async def lifespan(_):
        threading.Thread(target=follow, daemon=True).start()
        yield
        stopped.set()

    app = fastapi.FastAPI(lifespan=lifespan)

    @app.post("/predict")
    def predict(columns: dict[str, list]):  # Not `async`, so that FastAPI runs requests on its threads.
        try:
            return {"probabilities": predictor.predict(columns).tolist()}
        except oarlock.DataError as error:
            raise fastapi.HTTPException(422, str(error)) from None

    @app.get("/model")
    def model():
        return {"export": current.name, "id": predictor.id}

    return app


if __name__ == "__main__":
    uvicorn.run(make_app(*sys.argv[1:]), host="127.0.0.1", port=8000)
