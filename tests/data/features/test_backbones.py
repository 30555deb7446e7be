"""Real pretrained models, which are downloaded from the Hugging Face hub."""

import json
import pickle
import shutil

import numpy as np
import pytest
from PIL import Image

import rpb_jax
from rpb_jax import RpbError, RpbWarning, data, presets
from tests import stand_ins
from tests.helpers import rpb

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not stand_ins.HAS_BACKBONES, reason="needs the extra `pretrained`"),
]

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
TEXTS = ["My card has not arrived.", "Where is the card you sent?", "", "I love soup. " * 300]


@pytest.fixture(scope="module")
def minilm():
    return data.Backbone(MINILM)


@pytest.fixture
def folder(minilm, tmp_path):
    """A copy of MiniLM's files."""
    return shutil.copytree(minilm._files.folder, tmp_path / "model")


def text_encoder(backbone):
    dataset = data.from_arrays([f"text {i}" for i in range(20)], np.arange(20) % 2)
    return data.prepare(dataset, feature_map=backbone).encoder


def test_a_users_precision_setting_is_no_obstacle_and_stays(minilm):
    import torch

    convolutions = torch.backends.cudnn.conv
    usual = convolutions.fp32_precision
    convolutions.fp32_precision = "none"
    try:
        assert minilm(["a"]).shape == (1, 384)
        assert convolutions.fp32_precision == "none"
    finally:
        convolutions.fp32_precision = usual


def test_sentences_are_embedded_by_meaning_and_apart_from_their_batch(minilm):
    features = minilm(TEXTS)
    np.testing.assert_allclose(np.linalg.norm(features, axis=1), 1, rtol=1e-5)
    assert features[0] @ features[1] > 0.4 > 0.2 > features[0] @ features[3]
    np.testing.assert_allclose([minilm([text])[0] for text in TEXTS], features, atol=1e-5)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(minilm))(TEXTS), features)


@pytest.mark.parametrize("holds_the_model", [False, True])
def test_a_backbone_leaves_a_gpu_whose_memory_is_taken(minilm, monkeypatch, holds_the_model):
    import torch

    def with_a_full_gpu(kind, fits, name="to"):
        move = getattr(kind, name)

        def to(self, *where, **options):
            if str(options.get("device", where[0] if where else None)) != "cuda":
                return move(self, *where, **options)
            if fits:
                return self
            raise torch.cuda.OutOfMemoryError("CUDA out of memory. Tried to allocate 20.00 MiB")

        monkeypatch.setattr(kind, name, to)

    expected = minilm(TEXTS)
    backbone = data.Backbone(MINILM)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    with_a_full_gpu(torch.nn.Module, holds_the_model)
    with_a_full_gpu(torch.Tensor, False)
    with_a_full_gpu(torch, False, "empty")
    with pytest.warns(RpbWarning, match="runs on the CPU.*XLA_PYTHON_CLIENT_PREALLOCATE") as heard:
        for _ in range(2):
            np.testing.assert_array_equal(backbone(TEXTS), expected)
    assert len(heard) == 1


@pytest.mark.parametrize(
    ("name", "width"), [("facebook/dinov2-small", 768), ("microsoft/resnet-50", 2048)]
)
def test_pictures_are_embedded_apart_from_their_batch(name, width, restored):
    digits = data.load("mnist_sample")
    x = digits.x[:4]
    backbone = data.Backbone(name)
    dataset = data.from_arrays(x, [0, 1, 0, 1])
    sample = data.prepare(dataset, feature_map=backbone, scaling="none")
    assert sample.train.input_shape == (width,)
    together = sample.encoder.encode_inputs(x)
    alone = restored(sample.encoder).encode_inputs([Image.fromarray(x[2].reshape(28, 28))])
    np.testing.assert_allclose(alone[0], together[2], atol=1e-3)
    assert np.abs(together[2] - together[3]).max() > 0.1
    with pytest.raises(RpbError, match="takes no texts"):
        backbone(["a cat"])


def test_fast_is_linear_only_on_a_backbones_features_alone(minilm):
    table = {"note": [f"text {i}" for i in range(20)], "age": np.arange(20.0)}
    mixed = data.from_arrays(table, np.arange(20) % 2, text_columns="note")
    encoders = text_encoder(minilm), data.prepare(mixed, feature_map=minilm).encoder
    models = [presets.fast(presets.Problem.of(each, 20, "texts")).model for each in encoders]
    assert models == ["linear", "mlp"]


def test_the_run_records_the_revision_and_notices_other_weights(minilm, folder, restored):
    encoder = restored(text_encoder(minilm))
    record = encoder.feature_map
    assert len(record["revision"]) == 40 and len(record["files"]["model.safetensors"]) == 64
    copied = encoder.with_feature_map(data.Backbone(folder))
    np.testing.assert_array_equal(copied.encode_inputs(TEXTS[:2]), encoder.encode_inputs(TEXTS[:2]))

    from_folder = restored(text_encoder(data.Backbone(folder)))
    (folder / "model.safetensors").chmod(0o600)
    with open(folder / "model.safetensors", "r+b") as file:
        file.seek(-4, 2)
        file.write(b"\1\0\0\0")
    with pytest.raises(RpbError, match=r"model\.safetensors differs"):
        from_folder.encode_inputs(TEXTS)


def test_commands_use_a_backbone_and_notice_another(folder, tmp_path, capsys):
    stand_ins.write_reviews(tmp_path / "a.csv")
    run = f"--workdir={tmp_path / 'run'}"
    dataset = f"--dataset={tmp_path / 'a.csv'}"
    train = ("train", run, dataset, "--text_columns=review", f"--backbone={folder}", "--stages=2")
    assert rpb(*train) != 0 and "--never_saw_data" in capsys.readouterr().err
    assert rpb(*train, "--never_saw_data", "--model=linear") == 0
    assert rpb("verify", run, dataset) == 0 and "The backbone" in capsys.readouterr().out

    moved = folder.rename(tmp_path / "moved")
    with pytest.warns(RpbWarning, match="not on this machine"):
        rpb_jax.verify(tmp_path / "run")
    assert rpb("predict", run, dataset, f"--output={tmp_path}/p.npy", f"--backbone={moved}") == 0
    assert np.mean(np.load(tmp_path / "p.npy") == ["loved", "hated"] * 100) > 0.9

    (moved / "modules.json").unlink()
    moved.rename(folder)
    assert rpb("verify", run) != 0 and "modules.json differs" in capsys.readouterr().err


def test_pickled_weights_are_refused(folder):
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(RpbError, match="pickled"):
        data.Backbone(folder)
    index = {"weight_map": {"weight": "pytorch_model.bin"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(RpbError, match="pickled"):
        data.Backbone(folder)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model_type": "own", "auto_map": {"AutoConfig": "own.A", "AutoModel": "own.B"}}, "code"),
        ({"quantization_config": {"bits": 4}}, "further code or weights"),
        ({"num_hidden_layers": 7}, "lacks the weights"),
    ],
)
def test_a_model_that_needs_more_than_its_weights_is_refused(folder, settings, message):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").unlink()
    (folder / "config.json").write_text(json.dumps(config | settings))
    (folder / "own.py").write_text(f"open({str(folder / 'ran')!r}, 'w').close()")
    with pytest.raises(RpbError, match=message):
        data.Backbone(folder)(TEXTS[:1])
    assert not (folder / "ran").exists()


def with_steps(folder, *, pooling=None, dense=None, general=None, modules=()):
    """Rewrites a copy of MiniLM as a sentence-transformers model with these steps."""
    steps = [("Transformer", ""), ("Pooling", "1_Pooling"), *modules]
    files = {"1_Pooling/config.json": {"word_embedding_dimension": 384} | (pooling or {})}
    if dense is not None:
        steps.append(("Dense", "2_Dense"))
        files["2_Dense/config.json"] = dense
    files["modules.json"] = [
        {"type": f"sentence_transformers.models.{t}", "path": p, "name": t} for t, p in steps
    ]
    files["config_sentence_transformers.json"] = general or {}
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(content))
    return folder


def test_poolings_prompts_and_dense_layers_are_followed(folder):
    import safetensors.numpy
    import torch
    import transformers

    texts = TEXTS[:2]
    tokens = transformers.AutoTokenizer.from_pretrained(folder)(
        f"query: {texts[0]}", return_tensors="pt"
    )
    with torch.no_grad():
        states = transformers.AutoModel.from_pretrained(folder)(**tokens)[0][0].numpy()
    weighted = np.average(states, axis=0, weights=np.arange(1, len(states) + 1))
    pooled = np.r_[states.max(0), states.sum(0) / len(states) ** 0.5, weighted]
    modes = ("max", "mean_sqrt_len", "weightedmean")
    with_steps(
        folder,
        pooling={f"pooling_mode_{mode}_tokens": True for mode in modes}
        | {"pooling_mode_mean_tokens": False},
        dense={"in_features": 1152, "out_features": 5, "activation_function": "torch.nn.Tanh"},
        general={"prompts": {"query": "query: "}, "default_prompt_name": "query"},
    )
    rng = np.random.default_rng(0)
    weight, bias = (rng.normal(0, 0.02, shape).astype(np.float32) for shape in ((5, 1152), 5))
    layer = {"linear.weight": weight, "linear.bias": bias}
    safetensors.numpy.save_file(layer, folder / "2_Dense/model.safetensors")
    np.testing.assert_allclose(
        data.Backbone(folder)(texts)[0], np.tanh(weight @ pooled + bias), atol=1e-4
    )

    # A run of format 2 took the mean of the tokens, and goes on doing so.
    dataset = data.from_arrays([f"text {i}" for i in range(20)], np.arange(20) % 2)
    for version, width in ((2, 384), (3, 5)):
        backbone = data.Backbone(folder)
        sample = data.prepare(
            dataset, feature_map=backbone._as_in_format_2() if version == 2 else backbone
        )
        stored = data.Encoder.from_json(sample.encoder.to_json())
        for encoder in (stored, stored.with_feature_map(data.Backbone(folder))):
            assert encoder.encode_inputs(texts).shape == (2, width)
    safetensors.numpy.save_file(
        layer | {"linear.bias": -bias}, folder / "2_Dense/model.safetensors"
    )
    with pytest.raises(RpbError, match=r"2_Dense/model.safetensors differs"):
        stored.with_feature_map(data.Backbone(folder))


@pytest.mark.parametrize(
    ("steps", "cause"),
    [
        ({"dense": {}}, "pickled weights are never loaded"),
        ({"modules": [("LSTM", "2_LSTM")]}, "a module 'LSTM'"),
        ({"pooling": {"pooling_mode": "attention"}}, "cannot be loaded.*attention"),
    ],
)
def test_steps_that_are_not_followed_are_refused(folder, steps, cause):
    with pytest.raises(RpbError, match=cause):
        text_encoder(data.Backbone(with_steps(folder, **steps)))
