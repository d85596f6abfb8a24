"""Serving and fine-tuning GPT-2, on a tiny random model in a folder."""

import json

import finetune_gpt2
import jax
import numpy as np
import pytest
import safetensors.numpy
import scipy.special
import serve_gpt2
import tokenizers
from helpers import copies_of

import statefx.nnx

WIDTH, HEADS, LAYERS, WORDS, END = 16, 2, 2, 40, 0
CONFIG = {
    "model_type": "gpt2",
    "n_embd": WIDTH,
    "n_head": HEADS,
    "n_layer": LAYERS,
    "n_positions": 16,
    "layer_norm_epsilon": 1e-5,
    "eos_token_id": END,
}


@pytest.fixture(autouse=True)
def _broadcasting():
    with jax.numpy_rank_promotion("allow"):
        yield


@pytest.fixture(scope="module")
def weights():
    shapes = {"wte.weight": (WORDS, WIDTH), "wpe.weight": (CONFIG["n_positions"], WIDTH)}
    layers = {
        "ln_1": (WIDTH,),
        "ln_2": (WIDTH,),
        "attn.c_attn": (WIDTH, 3 * WIDTH),
        "attn.c_proj": (WIDTH, WIDTH),
        "mlp.c_fc": (WIDTH, 4 * WIDTH),
        "mlp.c_proj": (4 * WIDTH, WIDTH),
    }
    layers = {f"h.{i}.{name}": shape for i in range(LAYERS) for name, shape in layers.items()} | {"ln_f": (WIDTH,)}
    for name, shape in layers.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[-1:]}
    rng = np.random.default_rng(0)
    scale = lambda name: 0.05 if name.endswith("bias") else 0.5
    return {name: scale(name) * rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}


@pytest.fixture
def folder(weights, tmp_path):
    """Its words are the numbers of their tokens."""
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    safetensors.numpy.save_file({f"transformer.{k}": x for k, x in weights.items()}, tmp_path / "model.safetensors")
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(i): i for i in range(WORDS)}, "0"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.save(tmp_path / "tokenizer.json")
    return tmp_path


def next_logits(weights, tokens):
    """GPT-2 in NumPy, over the whole sequence and with no cache."""

    def norm(name, x):
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
        return x * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    def linear(name, x):
        return x @ weights[f"{name}.weight"] + weights[f"{name}.bias"]

    n = len(tokens)
    x = weights["wte.weight"][tokens] + weights["wpe.weight"][:n].astype(np.float64)
    for h in (f"h.{i}" for i in range(LAYERS)):
        q, k, v = (
            part.reshape(n, HEADS, -1) for part in np.split(linear(f"{h}.attn.c_attn", norm(f"{h}.ln_1", x)), 3, 1)
        )
        shares = np.exp(np.einsum("qhd,khd->hqk", q, k) / np.sqrt(WIDTH // HEADS)) * np.tri(n)
        attended = np.einsum("hqk,khd->qhd", shares / shares.sum(-1, keepdims=True), v)
        x = x + linear(f"{h}.attn.c_proj", attended.reshape(n, WIDTH))
        y = linear(f"{h}.mlp.c_fc", norm(f"{h}.ln_2", x))
        x = x + linear(f"{h}.mlp.c_proj", y / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (y + 0.044715 * y**3))))
    return norm("ln_f", x[-1]) @ weights["wte.weight"].T


def test_replies_equal_those_of_numpy(weights, folder, capsys):
    prompts = ["3 1 4 1 5", "9", "2 6 5", "35 8 9 7 9 32 3"]
    flags = f"--model {folder} --slots 4 --busy 1 3 4 --tokens 6 --length 16".split()
    serve_gpt2.main([*flags, *(f"--prompt={prompt}" for prompt in prompts)])
    printed, replies = capsys.readouterr().out, set()
    for prompt in prompts:
        reply = []
        while len(reply) < 6 and END not in reply:
            reply.append(int(next_logits(weights, [*map(int, prompt.split()), *reply]).argmax()))
        assert f"{prompt!r} -> {' '.join(map(str, reply))!r}" in printed
        replies.add(tuple(reply))
    assert len(replies) == len(prompts)
    assert printed.count("slots busy") == 3 and "Every reply equals" in printed


def test_no_step_copies_the_caches(weights):
    count, length = 6, 4096
    model = serve_gpt2.Gpt2(jax.device_put(weights), CONFIG, length)
    slots = serve_gpt2.Slots(statefx.nnx.Resettable(serve_gpt2.Skipping(model)), count)
    shape = slots.caches["inner"]["model"]["blocks"][0]["keys"].shape
    tokens, flags = np.zeros(count, np.int32), np.zeros(count, bool)
    assert copies_of(shape, slots.step, slots.params, slots.caches, tokens, flags, flags) == 0


@pytest.mark.parametrize("file", ["config.json", "tokenizer.json", "model.safetensors"])
@pytest.mark.parametrize(
    "damage", [lambda path: path.unlink(), lambda path: path.write_text("{}")], ids=["lost", "bad"]
)
def test_a_broken_folder_gets_one_line(folder, file, damage):
    damage(folder / file)
    with pytest.raises(SystemExit, match="error: cannot load"):
        serve_gpt2.main(["--model", str(folder)])


@pytest.mark.parametrize(
    "setting",
    [{"activation_function": "relu"}, {"scale_attn_by_inverse_layer_idx": True}, {"tie_word_embeddings": False}],
)
def test_a_variant_that_is_not_implemented_is_refused(folder, setting):
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | setting))
    with pytest.raises(SystemExit, match=f"its {next(iter(setting))} is"):
        serve_gpt2.main(["--model", str(folder)])


@pytest.mark.parametrize("prompt", ["", "1 " * 13])
def test_a_prompt_that_does_not_fit_is_refused(folder, prompt):
    with pytest.raises(SystemExit, match="1 to 12 fit"):
        serve_gpt2.main(["--model", str(folder), "--tokens", "4", "--prompt", prompt])


@pytest.mark.parametrize("dropout", [0.0, 0.1])
def test_fine_tuning_starts_at_numpys_loss_but_for_dropout_and_lowers_it(weights, folder, capsys, dropout):
    rates = dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], dropout)
    (folder / "config.json").write_text(json.dumps(CONFIG | rates))
    pairs, losses = [([3, 1, 4], [1, 5]), ([9], [2]), ([6, 5], [35, 8, 9, 7])], []
    for prompt, reply in pairs:
        for i, target in enumerate([*reply, END]):
            losses.append(-scipy.special.log_softmax(next_logits(weights, prompt + reply[:i]))[target])
    text = lambda tokens: " ".join(map(str, tokens))
    lines = (json.dumps({"prompt": text(prompt), "reply": text(reply)}) for prompt, reply in pairs)
    (data := folder / "pairs.jsonl").write_text("\r\n".join(lines), encoding="utf-8-sig")
    forms = finetune_gpt2.main(f"--model {folder} --data {data} --batch 3 --length 8 --learning-rate 0.01".split())
    ours = forms["masks"].losses
    assert (ours[0] == pytest.approx(np.mean(losses), rel=1e-4)) == (not dropout) and ours[-1] < 0.7 * ours[0]
    assert "The losses match" in capsys.readouterr().out


@pytest.mark.parametrize("line", [b"{", b"[]", b'{"prompt": "1"}', b'{"prompt": "1", "reply": 2}', b'"\xff"'])
def test_a_bad_line_of_pairs_is_named_by_its_number(tmp_path, line):
    (data := tmp_path / "pairs.jsonl").write_bytes(b'{"prompt": "1", "reply": "2"}\n\n' + line)
    with pytest.raises(SystemExit, match="line 3,"):
        finetune_gpt2.main(["--model", str(tmp_path), "--data", str(data)])


def test_the_default_pairs_come_from_the_standard_library():
    replies = dict(finetune_gpt2.library_pairs())
    assert len(replies) > 300 and replies["# In the module textwrap:\ndef dedent(text):\n"].startswith("Remove any")
