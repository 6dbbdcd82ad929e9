"""Export and import without PyTorch. tests/parity checks the numbers against Transformers."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from support import assert_trees_close, card_code, scramble, small_config, train

import pretrax
from pretrax import PretraxError
from pretrax.cli.main import main
from pretrax.data.vocabulary import Vocabulary
from pretrax.exchange import exporting
from pretrax.exchange.matching import export_note, find_class
from pretrax.models import ModelSettings


def note(preset, vocabulary=None, **settings):
    return export_note(
        small_config(preset, **settings).build_objective(vocabulary or Vocabulary(32))
    )


@pytest.mark.parametrize(
    ("preset", "settings", "expected"),
    [
        ("gpt1", {"model__norm_position": "pre"}, "Exports to GPT2LMHeadModel."),
        ("gpt3", {"model__windows": 0}, "Exports to GPT2LMHeadModel."),
        ("bert", {"objective__sentence_task": "none"}, "Exports to BertForMaskedLM."),
        ("bert", {"objective__name": "rtd"}, "Exports to ElectraForPreTraining."),
        ("roberta", {"model__activation": "relu"}, "Exports to BertForMaskedLM."),
        (
            "albert",
            {
                "model__share_layers": False,
                "objective__sentence_task": "none",
                "model__activation": "gelu",
            },
            "Exports to ElectraForMaskedLM.",
        ),
        ("modern", {"objective__name": "memory_lm"}, "Exports to NanoChatForCausalLM."),
        ("modern", {"objective__name": "plm"}, "Exports to NanoChatModel, with its heads"),
        ("gpt2", {"model__softcap": 30}, "Exports to GPT2Model, with its heads"),
        ("modern", {"model__qk_norm": False}, "NanoChatForCausalLM. It needs model.qk_norm=True."),
        ("gpt1", {"model__activation": "gelu"}, "It needs model."),
        ("gpt3", {"model__windows": (2, 3)}, "It needs model.windows="),
        ("gpt2", {"objective__name": "mlm"}, "No Transformers class"),
        ("albert", {"model__embedding_width": None}, "No Transformers class"),
    ],
)
def test_the_class_follows_from_the_settings(preset, settings, expected):
    assert expected in note(preset, **settings)


def test_roberta_is_not_chosen_where_its_padding_id_also_ends_documents():
    assert note("roberta", Vocabulary(32, pad=5)) == "Exports to BertForMaskedLM."


@pytest.mark.parametrize(
    "name", [n for n, v in ModelSettings().trunk().items() if isinstance(v, bool)]
)
@pytest.mark.parametrize("preset", ["modern", "gpt2"])
def test_no_switch_is_dropped_silently(preset, name):
    def exported(**settings):
        objective = small_config(preset, **settings).build_objective(Vocabulary(32))
        match = find_class(objective)
        return objective.model.trunk(), (match.name, match.config, match.obstacles)

    before = exported()
    after = exported(**{f"model__{name}": not before[0][name]})
    assert (before[0] == after[0]) == (before[1] == after[1])


@pytest.fixture(scope="module")
def run(tmp_path_factory, corpus):
    folder = tmp_path_factory.mktemp("run")
    train(folder, corpus, "gpt2")
    return folder


@pytest.fixture(scope="module")
def exported(tmp_path_factory, run):
    directory = tmp_path_factory.mktemp("exported")
    pretrax.export(run, directory)
    return directory


@pytest.fixture
def out(tmp_path, exported):
    return shutil.copytree(exported, tmp_path / "out")


def test_export_then_import_returns_the_weights_without_pytorch(tmp_path, run):
    code = (
        "import sys; sys.modules.update(torch=None, transformers=None)\n"
        "from pretrax.cli.main import main\n"
        "run, out, back = sys.argv[1:]\n"
        "sys.exit(main(['export', run, out]) or main(['import', out, back]))"
    )
    subprocess.run(
        [sys.executable, "-c", code, run, tmp_path / "out", tmp_path / "back"], check=True
    )
    assert_trees_close(pretrax.load(tmp_path / "back").weights, pretrax.load(run).weights, 0)


def test_the_card_gives_the_facts_and_no_folder(out, run):
    card = (out / "README.md").read_text()
    facts = json.loads(card.split("## Training")[1])
    result = json.loads((run / "result.json").read_text())
    assert facts["objective"]["name"] == "clm"
    assert facts["budget"] == {key: result[key] for key in ("steps", "tokens", "flops")}
    assert facts["scores"]["valid_loss"] == result["valid_loss"]
    assert facts["data"]["sources"] == ["train.jsonl"]
    assert str(run.parent) not in card


def test_the_weights_are_as_readable_as_the_other_files(exported):
    assert len({path.stat().st_mode for path in exported.iterdir()}) == 1


def test_a_run_that_was_copied_without_its_log_exports(run, tmp_path):
    shutil.copytree(run, tmp_path / "run", ignore=shutil.ignore_patterns("metrics.jsonl"))
    pretrax.export(tmp_path / "run", tmp_path / "out")
    facts = json.loads((tmp_path / "out" / "README.md").read_text().split("## Training")[1])
    assert facts["budget"].keys() == {"steps", "flops"}


def test_an_export_replaces_only_an_export_and_only_when_asked(out, run):
    with pytest.raises(PretraxError, match="--overwrite"):
        pretrax.export(run, out)
    pretrax.export(run, out, overwrite=True)
    with pytest.raises(PretraxError, match="no part of an export"):
        pretrax.export(run, run, overwrite=True)


def test_a_failed_export_leaves_the_earlier_one_and_no_litter(out, run, monkeypatch, capsys):
    def full(*arguments, **options):
        raise OSError(28, "No space left on device")

    before = {file.name: file.read_bytes() for file in out.iterdir()}
    monkeypatch.setattr(exporting, "write_tokenizer", full)
    assert main(["export", str(run), str(out), "--overwrite"]) == 1
    assert "No space left" in capsys.readouterr().err
    assert {file.name: file.read_bytes() for file in out.iterdir()} == before
    assert list(out.parent.iterdir()) == [out]


def test_a_model_with_no_class_says_why_and_its_bundle_runs_without_pretrax(
    tmp_path, corpus, capsys
):
    settings = {"objective__name": "rtd", "objective__embedding_sharing": "disentangled"}
    train(tmp_path / "run", corpus, model__windows=3, model__segment_types=2, **settings)
    assert "It needs model.windows=(0,)" in capsys.readouterr().err
    scramble(tmp_path / "run")
    with pytest.raises(PretraxError, match="--bundle"):
        pretrax.export(tmp_path / "run", tmp_path / "out")
    pretrax.export(tmp_path / "run", tmp_path / "out", bundle=True)
    assert b".py" not in (tmp_path / "out" / "forward.stablehlo").read_bytes()
    code = (
        f"import sys; sys.modules.update(pretrax=None, flax=None)\n{card_code(tmp_path / 'out')}"
        "one = forward.call(weights, ids[1:], real[1:], segments[1:])\n"
        "np.savez(sys.argv[1], ids=ids, real=real, logits=logits, one=one[0])"
    )
    subprocess.run([sys.executable, "-c", code, tmp_path / "seen.npz"], check=True)
    seen = np.load(tmp_path / "seen.npz")
    expected = pretrax.load(tmp_path / "run").logits(seen["ids"], seen["real"])
    np.testing.assert_allclose(seen["logits"], expected, atol=1e-5)
    np.testing.assert_allclose(seen["one"], expected[1:], atol=1e-5)


def change_tensors(change):
    def apply(out):
        tensors = load_file(out / "model.safetensors")
        save_file(change(tensors) or tensors, out / "model.safetensors")

    return apply


def change_config(**entries):
    def apply(out):
        config = json.loads((out / "config.json").read_text())
        (out / "config.json").write_text(json.dumps(config | entries))

    return apply


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (
            change_tensors(lambda t: t | {"score.weight": np.ones(2)}),
            "unknown tensors: score.weight",
        ),
        (change_tensors(lambda t: t.__delitem__("transformer.ln_f.bias")), "lacks.*ln_f.bias"),
        (change_tensors(lambda t: t | {"lm_head.weight": t["transformer.wte.weight"] + 1}), "tied"),
        (change_config(n_inner=8), "config.json implies"),
        (change_config(scale_attn_weights=False), "scale_attn_weights=False"),
        (change_config(activation_function="mish"), "mish"),
        (change_config(model_type="bart"), "cannot import the model_type 'bart'"),
        (change_config(vocab_size=10), "belong together"),
        (lambda out: (out / "model.safetensors").rename(out / "pytorch_model.bin"), "no pickles"),
        (lambda out: (out / "model.safetensors").write_bytes(b"cut"), "Cannot read"),
        (lambda out: (out / "config.json").write_text("{"), "not valid JSON"),
        (shutil.rmtree, "not a folder"),
    ],
)
def test_a_bad_import_is_refused_and_makes_nothing(tmp_path, out, spoil, message):
    spoil(out)
    with pytest.raises(PretraxError, match=message):
        pretrax.import_model(out, tmp_path / "back")
    assert not (tmp_path / "back").exists()


def test_an_imported_run_is_a_config_that_goes_on_from_its_weights(tmp_path, out, corpus):
    pretrax.import_model(out, tmp_path / "back")
    with pytest.raises(PretraxError, match="not empty"):
        pretrax.import_model(out, tmp_path / "back")
    with pytest.raises(PretraxError, match="holds an imported model"):
        train(tmp_path / "back", corpus)
    train(tmp_path / "more", corpus, tmp_path / "back", optimizer__lr=1e-30)
    assert_trees_close(*(pretrax.load(tmp_path / name).weights for name in ("more", "back")), 1e-20)


def test_speedrun_has_no_class_and_its_bundle_gives_its_logits(tmp_path, run_of):
    run, scope = run_of("speedrun"), {}
    with pytest.raises(PretraxError, match="--bundle"):
        pretrax.export(run, tmp_path / "out")
    pretrax.export(run, tmp_path / "out", bundle=True)
    exec(card_code(tmp_path / "out"), scope)
    expected = pretrax.load(run).logits(scope["ids"], scope["real"])
    np.testing.assert_allclose(scope["logits"], expected, atol=1e-4)


def test_an_encoder_decoder_with_experts_has_a_bundle_that_gives_its_logits(tmp_path, run_of):
    run, scope = run_of("switch", model__experts=2), {}
    with pytest.raises(PretraxError, match=r"nearest is T5ForConditionalGeneration.*experts=1"):
        pretrax.export(run, tmp_path / "out")
    pretrax.export(run, tmp_path / "out", bundle=True)
    exec(card_code(tmp_path / "out"), scope)
    expected = pretrax.load(run).logits(scope["ids"], scope["real"], None, scope["decoder_ids"])
    np.testing.assert_allclose(scope["logits"], expected, atol=1e-4)
