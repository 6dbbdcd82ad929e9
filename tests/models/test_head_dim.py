import jax
import pytest
from support import small_config, toy_vocabulary

from pretrax.training.blueprint import Blueprint
from pretrax.training.costs import loss_of


@pytest.mark.parametrize("preset", ["modern", "bert", "xlnet"])
def test_head_dim_sets_the_attention_width_under_every_position_scheme(preset):
    config = small_config(preset, model__heads=3, model__head_dim=4, model__local_init=True)
    blueprint = Blueprint(config.build_objective(toy_vocabulary(32)))
    attention = "backbone.encoder.blocks.attention"
    assert blueprint.specs[f"{attention}.query.kernel"].shape == (2, 16, 12)
    assert blueprint.specs[f"{attention}.output.kernel"].shape == (2, 12, 16)
    assert jax.eval_shape(loss_of(blueprint, rows=2), blueprint.abstract()).shape == ()
