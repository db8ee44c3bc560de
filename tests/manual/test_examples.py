import sys
from pathlib import Path

import pytest
from processes import oarlock, run

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.parametrize("workers", [1, 2])
def test_digits_reach_97_percent(workers):
    result = oarlock("launch", "--workers", workers, EXAMPLES / "digits.py")
    assert float(result.stdout.split()[-1]) >= 0.97
    assert "Warning" not in result.stderr


TINY_MODEL = """
import runpy, sys, tokenizers, torch, transformers
words = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: k for k, word in enumerate("#abcdefg")}, "#"))
words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="#").save_pretrained("tiny")
sizes = dict(vocab_size=8, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
torch.manual_seed(0)
config = transformers.GPT2Config(**sizes, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0)
transformers.GPT2LMHeadModel(config).save_pretrained("tiny")
sys.argv = sys.argv[1:]
runpy.run_path(sys.argv[0])
"""


@pytest.mark.slow
def test_a_hugging_face_model_learns_alike_on_one_and_two_workers(tmp_path):
    # Lines of uneven length, and a last batch of one line.
    (tmp_path / "text").write_text("".join(" ".join("abcdefg"[: 2 + k * k % 6]) + "\n" for k in range(65)))
    arguments = [EXAMPLES / "language_model.py", "text", "--model", "tiny", "--lr", 0.01, "--epochs", 3]
    options = {"cwd": tmp_path, "env": {"HF_HUB_OFFLINE": 1}}
    results = [run([sys.executable, "-c", TINY_MODEL, *arguments], **options)]
    results.append(oarlock("launch", "--workers", 2, *arguments, **options))
    one, two = ([float(line.split()[-1]) for line in result.stdout.splitlines()] for result in results)
    assert one[-1] < 0.6 * one[0]
    assert two == pytest.approx(one, abs=1e-4)
