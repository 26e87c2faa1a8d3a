"""The scripts in docs/other-trainers.md, run as they stand. Their model's name leads to a tiny local one."""

import contextlib
import re
import shlex
import shutil
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file

from tests import tokenizers as small
from tests.outputs import invoke, rows

PAGE = (Path(__file__).parents[2] / "docs/other-trainers.md").read_text()
(COMMAND,) = re.findall(r"^```sh\n(.*?)^```", PAGE, re.MULTILINE | re.DOTALL)
SCRIPTS = re.findall(r"^```python\n(.*?)^```", PAGE, re.MULTILINE | re.DOTALL)
MODEL = "HuggingFaceTB/SmolLM2-135M"
DATA = "datakit-out/smol"
SAVED_STEP = 20

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*pin_memory", "ignore:.*set_vital")]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("page")
    for number in range(45):
        (root / f"f{number}.py").write_text("".join(f"x{i} = {number * i}\n" for i in range(1 + number % 7)))
    with contextlib.chdir(root):
        shutil.copytree(small.folder("gpt2"), MODEL)
        done = invoke(*shlex.split(COMMAND)[1:], "--seq-len", 32, "--lang", "python", "--workers", 1)
        assert done.exit_code == 0, done.output
        sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
        vocab_size = len(transformers.AutoTokenizer.from_pretrained(MODEL))
        sizes["vocab_size"] = vocab_size
        config = transformers.LlamaConfig(initializer_range=0.3, tie_word_embeddings=True, **sizes)
        transformers.LlamaForCausalLM(config).save_pretrained(MODEL)
        assert max(max(row["input_ids"]) for row in rows(DATA)) >= vocab_size  # So the embeddings must grow.
    return root


@pytest.fixture
def losses_alone(folder, monkeypatch):
    """Gets the loss of each training batch's examples, run one by one with the weights of that step."""
    stored = rows(folder / DATA)
    forward = transformers.LlamaModel.forward
    found = []

    def examples_of(padded):
        (row,) = [row for row in stored if padded == row["input_ids"] + [0] * (len(padded) - len(row["input_ids"]))]
        return torch.tensor(row["input_ids"]).split(row["seq_lengths"])

    def watched(model, input_ids, **keywords):
        losses = []
        with torch.no_grad():
            for ids in (ids for padded in input_ids.tolist() for ids in examples_of(padded)):
                logits = forward(model, ids[None]).last_hidden_state[0] @ model.embed_tokens.weight.T
                losses.append(F.cross_entropy(logits[:-1], ids[1:], reduction="none"))
        found.append(torch.cat(losses).mean().item())
        return forward(model, input_ids, **keywords)

    monkeypatch.setattr(transformers.LlamaModel, "forward", watched)
    return found


def run(script, capsys):
    """The script's --out, the losses that it reported, and its final weights."""
    names = {}
    exec(script, names)
    losses = [float(loss) for loss in re.findall(r"^step \d+ loss (.*)", capsys.readouterr().out, re.MULTILINE)]
    if "trainer" in names:
        losses = [entry["loss"] for entry in names["trainer"].state.log_history if "loss" in entry]
    return Path(names["OUT"]), losses, load_file(f"{names['OUT']}/final/model.safetensors")


@pytest.mark.parametrize("number", range(3), ids=["transformers", "TRL", "plain loop"])
def test_a_script_gives_each_examples_own_loss_and_resumes_exactly(number, folder, losses_alone, monkeypatch, capsys):
    monkeypatch.chdir(folder)
    out, losses, weights = run(SCRIPTS[number], capsys)
    steps = (len(rows(DATA)) + 1) // 2
    assert SAVED_STEP + 1 < len(losses) == steps < 2 * SAVED_STEP
    assert losses == pytest.approx(losses_alone, abs=1e-4)

    for later in out / "final", out / f"checkpoint-{steps}":  # As if the run had been killed.
        shutil.rmtree(later, ignore_errors=True)
    losses_alone.clear()
    _, resumed_losses, resumed_weights = run(SCRIPTS[number], capsys)
    assert len(losses_alone) == steps - SAVED_STEP
    assert resumed_losses[SAVED_STEP - steps :] == losses[SAVED_STEP:]
    torch.testing.assert_close(resumed_weights, weights, rtol=0, atol=0)
