"""Fine-tune a Hugging Face language model on the lines of a text file. Needs `pip install transformers`.

    oarlock launch --workers 2 examples/language_model.py LICENSE

The four lines marked `# +` make it distributed. Lines differ in length, so the loss is a mean over tokens
and not over rows, and `fleet.mean` takes it over all workers.
"""

import argparse
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from oarlock import fleet

parser = argparse.ArgumentParser()
parser.add_argument("text", type=Path)
parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the Hub, or a folder")
parser.add_argument("--epochs", type=int, default=2)
parser.add_argument("--lr", type=float, default=1e-4)
parser.add_argument("--out", default="runs/language_model")
args = parser.parse_args()

fleet.init()  # +
tokenizer = AutoTokenizer.from_pretrained(args.model)
tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
lines = [line.strip() for line in args.text.read_text().splitlines() if line.strip()]


def encode(texts):
    return dict(tokenizer(texts, padding=True, truncation=True, max_length=128, return_tensors="pt"))


model = fleet.distributed_model(AutoModelForCausalLM.from_pretrained(args.model).train())  # +
optimizer = fleet.distributed_optimizer(torch.optim.AdamW(model.parameters(), args.lr), model)  # +
loader = fleet.distributed_loader(lines, batch_size=16, shuffle=True, collate_fn=encode)  # +

for epoch in range(args.epochs):
    losses = []
    for batch in loader:
        logits = model(**batch, use_cache=False).logits[:, :-1]
        each = torch.nn.functional.cross_entropy(logits.transpose(1, 2), batch["input_ids"][:, 1:], reduction="none")
        loss = fleet.mean(each, batch["attention_mask"][:, 1:])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    if fleet.is_first_worker():
        print(f"epoch {epoch}: loss {sum(losses) / len(losses):.6f}")

fleet.save(args.out, model)
