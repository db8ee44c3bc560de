"""Zhou et al., "Deep Interest Network for Click-Through Rate Prediction" (2018)."""

import torch

from oarlock.data import Batch
from oarlock.models.base import Inputs, Model, Pooled
from oarlock.models.layers import Hidden, Tower

_UNIT_WIDTH = 36


class DIN(Model):
    """A network in which each history is pooled with weights that depend on the row's item.

    As in the paper the weights have no softmax, so two matching items count for more than one.
    """

    def __init__(self, inputs: Inputs, dim: int, hidden: Hidden) -> None:
        super().__init__(inputs, dim, unpooled=list(inputs.histories))
        self.unit = torch.nn.Sequential(
            torch.nn.Linear(4 * dim, _UNIT_WIDTH), torch.nn.PReLU(), torch.nn.Linear(_UNIT_WIDTH, 1)
        )
        self.deep = Tower(inputs.slots * dim, inputs.dense.width, hidden, inputs.outputs)

    def logits(self, batch: Batch | Pooled, dense: torch.Tensor) -> torch.Tensor:
        fields = list(self.fields(batch).unbind(1))
        for slot, item in self.inputs.histories.items():
            history, mask = self.sequence(batch, slot)
            rows, places = self.real(batch, mask)
            earlier = history[rows, places]
            # Each device has one way of picking rows whose gradient is added up in a fixed order.
            query = fields[item].index_select(0, rows) if rows.is_cpu else fields[item][rows]
            weights = self.unit(torch.cat([earlier, query, earlier * query, earlier - query], 1))
            padded = history.new_zeros(mask.shape).index_put((rows, places), weights.squeeze(1).to(history.dtype))
            fields[slot] = (padded.unsqueeze(2) * history).sum(1)  # The rows of padding are zeros.
        logits: torch.Tensor = self.deep(torch.stack(fields, 1), dense)
        return logits

    def start_at(self, logits: torch.Tensor) -> None:
        self.deep.start_at(logits)
