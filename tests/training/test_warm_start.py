import shutil

import numpy as np
import orbax.checkpoint.experimental.v1 as ocp
import pytest
from support import logged, train
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

import pretrax
from pretrax import PretraxError

pytestmark = pytest.mark.integration

# The first step of a warm-up has the rate 0, so such a run ends with the weights it began with.
STANDING_STILL = {
    "train__steps": 2,
    "optimizer__warmup": 1,
    "train__valid_every": 1,
    "optimizer__lr": 1e-30,
}
TABLE = "backbone.embeddings.tokens"


@pytest.fixture(scope="module")
def source(tmp_path_factory, corpus):
    folder = tmp_path_factory.mktemp("source")
    train(folder, corpus)
    return folder


def test_a_warm_start_is_at_step_zero_with_the_sources_validation_loss(tmp_path, corpus, source):
    train(tmp_path, corpus, train__init_from=str(source), train__seed=1, **STANDING_STILL)
    first = logged(tmp_path)[0]
    assert (first["step"], first["valid_loss"]) == (1, logged(source)[-1]["valid_loss"])


def test_another_objective_gets_the_backbone_as_it_is_used(tmp_path, corpus, capsys):
    electra = {"objective__name": "rtd", "objective__embedding_sharing": "disentangled"}
    train(tmp_path / "rtd", corpus, **electra)
    train(tmp_path / "clm", corpus, train__init_from=str(tmp_path / "rtd"), **STANDING_STILL)
    output = capsys.readouterr().err
    assert "New: heads.tokens.matrix\n" in output
    assert f"Loaded: {TABLE}," in output and "Unused: heads.detector" in output
    old, new = (pretrax.load(tmp_path / name).weights for name in ("rtd", "clm"))
    assert old["heads.token_difference"].any()
    np.testing.assert_array_equal(new[TABLE], old[TABLE] + old["heads.token_difference"])


def test_a_tokenizer_without_a_mask_gains_one_and_keeps_its_rows(tmp_path, corpus):
    tokenizer = Tokenizer(models.WordLevel(unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.train(
        [corpus["data.train"]], trainers.WordLevelTrainer(special_tokens=["<unk>", "</s>"])
    )
    tokenizer.save(str(tmp_path / "words.json"))
    train(tmp_path / "clm", corpus, data__tokenizer=str(tmp_path / "words.json"))
    train(
        tmp_path / "mlm",
        corpus,
        objective__name="mlm",
        train__init_from=str(tmp_path / "clm"),
        **STANDING_STILL,
    )
    old, new = (pretrax.load(tmp_path / name) for name in ("clm", "mlm"))
    assert new.objective.vocabulary.mask == len(old.weights[TABLE]) == tokenizer.get_vocab_size()
    np.testing.assert_array_equal(new.weights[TABLE][:-1], old.weights[TABLE])
    with pytest.raises(PretraxError, match="not the tokenizer"):
        tokenizer.add_tokens(["another"])
        tokenizer.save(str(tmp_path / "words.json"))
        train(tmp_path / "clm", corpus, data__tokenizer=str(tmp_path / "words.json"))


def test_another_backbone_is_refused_even_if_its_shapes_fit(tmp_path, corpus, source):
    with pytest.raises(PretraxError, match=r"set model\.heads=2"):
        train(tmp_path / "run", corpus, train__init_from=str(source), model__heads=4)
    assert not (tmp_path / "run").exists()


def test_a_renamed_tensor_is_an_error(tmp_path, corpus, source):
    renamed = shutil.copytree(source, tmp_path / "renamed")
    parts = ocp.load_checkpointables(renamed / "checkpoints" / "6")
    parts["weights"]["backbone.embeddings.words"] = parts["weights"].pop(TABLE)
    ocp.save_checkpointables(renamed / "checkpoints" / "6", parts, overwrite=True)
    with pytest.raises(PretraxError, match="No checkpoint"):
        train(tmp_path / "run", corpus, train__init_from=str(renamed))
