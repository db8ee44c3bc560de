"""The model of examples/endless.py, and a request for it."""

import numpy as np
import production_scenarios as scenarios

endless = scenarios.example("endless")
Net, HOURS = endless.Net, 6
REQUEST = {name: np.concatenate([scenarios.hour(k)[name][:40] for k in range(HOURS)]) for name in scenarios.hour(0)}
MODULE = f"{scenarios.EXAMPLES}/endless.py:Net"
