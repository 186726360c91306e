"""The models in examples/models, against `transformers` and PyTorch.

Real weights come from Hugging Face, and run on OpenCL, WebGPU and CUDA.
The rest is tested on tiny seeded models.
"""

import functools
import importlib
import itertools
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from chosen_devices import on

import fourfold as ff

MODELS = Path(__file__).parents[1] / "examples" / "models"
QUESTION = "Pourquoi le café est-il noir ? ☕"
TEMPLATE = "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"
# Longer than a block of attention's threads off a GPU, so that it takes several passes.
PROMPT, STEPS = [5, 250, 0, 17, 256, 99, 99, 3, 42], 10


@functools.cache
def example(name):
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(MODELS)
        return importlib.import_module(name)


on_drivers = on("opencl", "webgpu", "cuda")
on_one = on("opencl")


def llama_from(model, format, context):
    files = example("checkpoints")
    config, weights = files.read_json(str(model), "config.json"), files.read_weights(str(model))
    return example("llama").Llama(config, weights, format, context)


def failure(script, *arguments):
    with pytest.raises(SystemExit) as stop:
        example(script).main([str(argument) for argument in arguments])
    return stop.value.code


@pytest.fixture(scope="module", autouse=True)
def _one_torch_thread():
    """On a busy machine, PyTorch's threads would spend most of a small op waiting for one another."""
    import torch

    usual = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(usual)


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """A folder as `transformers` saves one. It has an odd vocabulary of bytes, and a head of its own."""
    import tokenizers
    import torch
    import transformers

    folder = tmp_path_factory.mktemp("models") / "mon modèle 1"
    sizes = {"hidden_size": 96, "intermediate_size": 160, "num_attention_heads": 6, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=257,
        num_hidden_layers=2,
        initializer_range=0.1,
        rope_theta=500.0,
        eos_token_id=256,
        **sizes,
    )
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(config)
    for weight in model.parameters():
        if weight.ndim == 1:
            torch.nn.init.uniform_(weight, 0.5, 1.5)
    model.bfloat16().save_pretrained(folder)
    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({c: i for i, c in enumerate(letters)}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", chat_template=TEMPLATE
    ).save_pretrained(folder)
    return folder


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / tiny.name)


def edit_config(folder, **changes):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | changes))


def exact_logits(folder, format, tokens):
    import gguf
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float64).requires_grad_(
        False
    )
    for name, weight in model.named_parameters():
        if format == "q4_0" and "_proj" in name:
            blocks = gguf.quantize(weight.float().numpy(), gguf.GGMLQuantizationType.Q4_0)
            weight.copy_(torch.from_numpy(gguf.dequantize(blocks, gguf.GGMLQuantizationType.Q4_0)))
    return model(torch.tensor([tokens])).logits[0].numpy()


def check_decoding(folder, format, prompt=PROMPT):
    model = llama_from(folder, format, len(prompt) + STEPS)
    tokens, logits = zip(*((token, model.logits.numpy()) for token in model.generate(prompt)), strict=True)
    exact = exact_logits(folder, format, [*prompt, *tokens[:-1]])[len(prompt) - 1 :]
    # In bf16, some twenty roundings of up to 2^-8 lie between a token and its logits.
    np.testing.assert_allclose(logits, exact, atol=exact.std() * (1e-4 if format == "f32" else 0.08))
    assert list(tokens) == np.argmax(logits, 1).tolist() and len(tokens) == STEPS
    return model, tokens


def greedy_answer(model, question, count):
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    messages = [{"role": "user", "content": question}]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    network = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    length = prompt["input_ids"].shape[1]
    tokens = network.generate(**prompt, max_new_tokens=count, do_sample=False)[0].tolist()
    return tokens[:length], tokens[length:], tokenizer


@pytest.fixture(scope="module")
def smollm2_answer():
    return greedy_answer(example("chat").MODEL, "Why is the sky blue?", 32)


@on_drivers
def test_smollm2_gives_the_tokens_of_transformers(device, smollm2_answer):
    prompt, expected, tokenizer = smollm2_answer
    chat = example("chat")
    assert chat.as_prompt(chat.MODEL, "Why is the sky blue?") == tokenizer.decode(prompt)
    assert len(expected) == 32
    assert list(llama_from(chat.MODEL, "f32", len(prompt) + 32).generate(prompt)) == expected


@on("webgpu", "cuda", "metal-host")
@pytest.mark.parametrize("format", ["bf16", "q4_0"])
def test_narrow_formats_give_the_logits_of_their_weights(device, tiny, format):
    check_decoding(tiny, format)


@on("cuda-host", "cuda")
@pytest.mark.parametrize("format", ["f32", "q4_0"])
def test_blocks_of_a_gpus_size(device, tiny, format, monkeypatch):
    monkeypatch.setattr(example("llama"), "CPU_THREADS", example("llama").GPU_THREADS)
    check_decoding(tiny, format, np.random.default_rng(0).integers(257, size=250).tolist())


@on("interpreter")
def test_a_model_passes_the_checker_and_takes_prompt_after_prompt(device, tiny, monkeypatch):
    monkeypatch.setenv("FOURFOLD_CHECK", "1")
    model, tokens = check_decoding(tiny, "f32")
    next(earlier := model.generate([7]))
    assert tuple(itertools.islice(model.generate(PROMPT), 2)) == tokens[:2]
    with pytest.raises(RuntimeError, match="a later prompt"):
        next(earlier)
    for prompt in ([], [1] * model.context):
        with pytest.raises(ValueError, match=f"the prompt must have 1 to 18 tokens, not {len(prompt)}"):
            next(model.generate(prompt))
    with pytest.raises(IndexError):
        next(model.generate([1, 257]))


@on_one
def test_chat_streams_an_answer_from_a_folder_and_stops_at_its_end(device, folder, capsys, monkeypatch):
    _, tokens, tokenizer = greedy_answer(folder, QUESTION, 24)
    # The last new letter ends the answer, and a whole character comes before it.
    end = max(
        at
        for at in range(1, 24)
        if tokens[at] not in tokens[:at] and tokenizer.decode(tokens[at - 1]).isascii()
    )
    edit_config(folder, eos_token_id=[256, tokens[end]])
    for path in folder.glob("*.json"):
        path.write_text(path.read_text("utf-8"), "utf-8-sig", newline="\r\n")
    events, generate = [], example("llama").Llama.generate

    def watched(model, prompt):
        for token in generate(model, prompt):
            events.append(capsys.readouterr().out)
            yield token

    monkeypatch.setattr(example("llama").Llama, "generate", watched)
    example("chat").main([QUESTION, "--model", str(folder), "--format", "F32", "--tokens", "24"])
    assert "".join(events) == tokenizer.decode(tokens[:end]) and sum(map(bool, events)) > 3
    rest = capsys.readouterr()
    assert rest.out == "\n" and rest.err.startswith(f"{end} tokens, ")


@on("interpreter")
@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({"model_type": "gpt2"}, (), "model_type must be 'llama', not 'gpt2'"),
        ({"attention_bias": True}, (), "attention_bias must be False"),
        ({"rope_scaling": {"factor": 2}}, (), "rope_scaling must be None"),
        ({"rope_parameters": {"rope_type": "yarn"}}, (), "rope_type must be 'default', not 'yarn'"),
        ({"rope_parameters": {}}, (), "rope_theta must be a number above 0, not None"),
        ({"num_key_value_heads": 4}, (), "a multiple of its num_key_value_heads"),
        ({"num_attention_heads": 8}, (), "heads must be a multiple of 8"),
        ({"intermediate_size": 168}, ("--format", "q4_0"), "intermediate_size must be a multiple of 32"),
        ({"intermediate_size": 168}, (), "no model.layers.0.mlp.gate_proj.weight of shape (168, 96)"),
        ({"num_hidden_layers": 3}, (), "no model.layers.2.input_layernorm.weight"),
        ({}, ("--tokens", 10**9), "the model takes 1 to 2048 tokens in all"),
        ({}, ("--tokens", 0), "--tokens must be at least 1"),
    ],
)
def test_chat_refuses_what_it_cannot_run(device, folder, changes, options, message):
    edit_config(folder, **changes)
    assert message in failure("chat", "Hi", "--model", folder, *options)


@pytest.mark.parametrize(
    "name", ["config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"]
)
def test_chat_names_a_damaged_or_missing_file(folder, name):
    (folder / name).write_bytes((folder / name).read_bytes()[:-40])
    assert failure("chat", "Hi", "--model", folder).startswith(f"error: {name} of '{folder}' is ")
    (folder / name).unlink()
    assert failure("chat", "Hi", "--model", folder) == f"error: '{folder}' has no {name}"


def test_a_mistyped_folder_is_named(tmp_path):
    # No name on Hugging Face has this form, so nothing is asked of it.
    assert f"'{tmp_path / 'no such'}' is not a folder" in failure(
        "chat", "Hi", "--model", tmp_path / "no such"
    )


def test_the_examples_need_no_torch():
    code = (
        "import sys, chat, resnet, train; sys.exit('torch' in sys.modules or 'transformers' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], cwd=MODELS, check=True)


def torch_resnet(picture):
    import torch
    import torch.nn.functional as F

    files = example("checkpoints").read_weights(example("resnet").MODEL)
    weights = {name: torch.from_numpy(tensor).double() for name, tensor in files.items()}

    def layer(x, conv, norm, stride, padding):
        x = F.conv2d(x, weights[f"{conv}.weight"], None, stride, padding)
        return F.batch_norm(
            x, *(weights[f"{norm}.{p}"] for p in ("running_mean", "running_var", "weight", "bias"))
        )

    x = torch.from_numpy((picture / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]).permute(2, 0, 1)
    x = F.max_pool2d(layer(x[None], "conv1", "bn1", 2, 3).relu(), 3, 2, 1)
    for name in (f"layer{stage}.{index}" for stage in "1234" for index in "01"):
        halves = f"{name}.downsample.0.weight" in weights
        y = layer(x, f"{name}.conv1", f"{name}.bn1", 1 + halves, 1).relu()
        skip = layer(x, f"{name}.downsample.0", f"{name}.downsample.1", 2, 0) if halves else x
        x = (layer(y, f"{name}.conv2", f"{name}.bn2", 1, 1) + skip).relu()
    return F.linear(x.mean((2, 3)), weights["fc.weight"], weights["fc.bias"])[0].numpy()


@pytest.fixture(scope="module")
def picture(tmp_path_factory):
    """Noisy rings around the middle of a wide picture."""
    from PIL import Image

    rows, cols = np.mgrid[-150:150, -200:200]
    rings = 100 * np.sin(np.hypot(rows, cols)[..., None] / [5, 9, 14])
    pixels = rings + np.random.default_rng(0).uniform(105, 150, rings.shape)
    path = tmp_path_factory.mktemp("pictures") / "été 1.png"
    Image.fromarray(pixels.astype(np.uint8)).convert("RGBA").save(path)
    return path


@on_drivers
def test_resnet18_gives_pytorchs_logits(device, picture):
    network = example("resnet").ResNet(example("resnet").MODEL)
    pixels = network.read_picture(picture)
    assert pixels.shape == (224, 224, 3) and np.abs(pixels.astype(int) - pixels[::-1, ::-1]).mean() < 20
    np.testing.assert_allclose(network(ff.asarray(pixels[None])).numpy()[0], torch_resnet(pixels), 0, 1e-3)


@on_one
def test_resnet_names_the_classes_from_a_folder(device, picture, tmp_path, capsys):
    resnet, folder, labels = example("resnet"), tmp_path / "mon réseau", tmp_path / "noms.txt"
    folder.mkdir()
    for name in ("config.json", "model.safetensors"):
        shutil.copy(example("checkpoints").find(resnet.MODEL, name), folder / name)
    labels.write_text("".join(f"né {index}\n" for index in range(1000)), "utf-8-sig", newline="\r\n")
    resnet.main([str(picture), "--model", str(folder), "--labels", str(labels)])
    best = np.argsort(-torch_resnet(resnet.ResNet(str(folder)).read_picture(picture)))[:5]
    assert re.findall(r"%  né (\d+)\n", capsys.readouterr().out) == [str(index) for index in best]
    assert "cannot identify image file" in failure("resnet", labels, "--model", folder)
    labels.write_text("cat\ndog\n")
    assert "has 2 lines, but there are 1000" in failure(
        "resnet", picture, "--model", folder, "--labels", labels
    )
    edit_config(folder, architecture="resnet34")
    assert "the weights have no layer1.2.conv1.weight" in failure("resnet", picture, "--model", folder)
    edit_config(folder, architecture="resnet50")
    assert "must be resnet18 or resnet34, not 'resnet50'" in failure("resnet", picture, "--model", folder)


def batches():
    words = np.random.default_rng(0).choice(
        ["four", "fold", "kernel", "tile", "graph", "été", "on", "a"], 999
    )
    return example("train").random_batches(" ".join(words).encode(), 100, seed=1)


@pytest.fixture(scope="module")
def torch_training():
    """The losses and last weights of `transformers`' Llama under PyTorch's AdamW, in f64."""
    import torch
    import transformers

    train = example("train")
    sizes = {"hidden_size": train.WIDTH, "intermediate_size": train.INNER, "num_attention_heads": train.HEADS}
    config = transformers.LlamaConfig(vocab_size=256, num_hidden_layers=train.LAYERS, **sizes)
    model = transformers.LlamaModel(config).double()
    model.load_state_dict(
        {f"{name}.weight": torch.from_numpy(w) for name, w in train.first_weights(2).items()}
    )
    optimizer, losses = torch.optim.AdamW(model.parameters(), train.RATE), []
    for batch in batches():
        passages = torch.from_numpy(batch).long()
        logits = model(passages[:, :-1]).last_hidden_state @ model.embed_tokens.weight.T
        loss = torch.nn.functional.cross_entropy(logits.mT, passages[:, 1:])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses, model.state_dict()


@on("opencl", "cuda")
def test_training_follows_pytorch(device, torch_training):
    train, (expected, last_weights) = example("train"), torch_training
    weights = {name: ff.asarray(weight) for name, weight in train.first_weights(2).items()}
    losses = list(train.train(weights, batches()))
    assert len(losses) == 100 and losses[-1] < losses[0] / 5
    np.testing.assert_allclose(losses, expected, 1e-4)
    for name, weight in weights.items():
        np.testing.assert_allclose(weight.numpy(), last_weights[f"{name}.weight"], 0, 1e-3, err_msg=name)


@on_one
def test_the_training_script_reads_a_file(device, tmp_path, capsys):
    path = tmp_path / "mon texte.txt"
    assert "mon texte.txt" in failure("train", path)
    path.write_bytes(b"ab" * 16)
    assert failure("train", path) == "error: the text must have more than 32 bytes, not 32"
    path.write_bytes(b"ab" * 17)
    example("train").main([str(path), "--steps", "12"])
    steps, losses = np.array(re.findall(r"step (\d+): loss (\S+)", capsys.readouterr().out), float).T
    assert steps.tolist() == [1, 10, 12] and losses[0] > losses[1] > losses[2]
