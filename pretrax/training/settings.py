"""The settings of training, the optimizer and the mesh."""

from typing import Annotated, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from pretrax.errors import PretraxError
from pretrax.settings import BelowOne, PositiveShare, Settings, Share

BUDGETS = ("steps", "tokens", "flops", "seconds", "epochs")
MOST_STEPS = 2**31 - 1


class TrainSettings(Settings):
    steps: PositiveInt = 1000
    """The budget in optimizer updates, unless `tokens`, `flops`, `seconds` or `epochs` is set."""
    tokens: PositiveFloat | None = None
    """The budget in tokens. A step counts `batch_size` x `data.length`."""
    flops: PositiveFloat | None = None
    """The budget in executed model FLOPs, as `pretrax plan` counts them."""
    seconds: PositiveFloat | None = None
    """The budget in seconds of stepping. A few trial steps turn it into steps, once."""
    epochs: PositiveFloat | None = None
    """The budget in passes over the training text."""
    batch_size: PositiveInt = 16
    """Rows in a step, over all devices."""
    microbatches: PositiveInt | None = None
    """Parts that a batch is computed in. Changes only rounding. None: chosen for the device."""
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    """Decides the initial weights, the order of rows, corruption and dropout."""
    deterministic: bool = False
    """Makes a GPU run bit-exact across repeats and resumes, with slower kernels."""
    init_from: str | None = None
    """A run folder whose weights and tokenizer to start from, at step 0."""
    vectors: str | None = None
    """A text file of word vectors, word2vec's or GloVe's, for the embeddings to start from."""
    log_every: PositiveInt = 10
    """Steps between lines of `metrics.jsonl`."""
    valid_every: PositiveInt = 500
    """Steps between validations. The last step is validated too, and so are some ends of epochs.
    Each saves a checkpoint."""
    valid_tokens: PositiveInt = 250_000
    """The most tokens to validate on. Of a longer text, evenly spaced rows are read."""
    checkpoint_every: PositiveInt = 1000
    """Steps between checkpoints."""
    checkpoint_minutes: PositiveFloat = 15.0
    """Also save when this long has passed since the last checkpoint."""
    keep_checkpoints: Annotated[int, Field(ge=2)] = 2
    """How many of the latest checkpoints are kept, besides the best."""
    profile_steps: NonNegativeInt = 0
    """Steps to capture a profiler trace of, for TensorBoard, once the first three are done."""

    @model_validator(mode="after")
    def _check_budget(self) -> Self:
        given = [f"train.{name}" for name in BUDGETS[1:] if getattr(self, name) is not None]
        if len(given) > 1:
            raise PretraxError(f"{' and '.join(given)} each set the budget. Keep one of them.")
        if self.init_from and self.vectors:
            raise PretraxError(
                "train.init_from brings its own embeddings. Leave out train.vectors."
            )
        return self


class OptimizerSettings(Settings):
    name: Literal["adamw", "lamb", "muon", "adagrad"] = "muon"
    """`muon` takes the hidden matrices, at the size of AdamW's updates, and AdamW the rest.
    `adagrad` is for word vectors: it updates after each row, and has no decay or clipping."""
    lr: PositiveFloat | None = None
    """The peak learning rate. None: by a rule for `muon`, from the width, batch and budget."""
    embedding_rate: PositiveFloat = 1.0
    """Multiplies the rate of embedding tables."""
    layer_decay: PositiveShare = 1.0
    """Multiplies the rate once more for each layer down from the heads, as in fine-tuning."""
    beta1: BelowOne = 0.8
    """Decay of Adam's mean gradient."""
    beta2: BelowOne = 0.99
    """Decay of Adam's mean squared gradient."""
    momentum: BelowOne = 0.85
    """Decay of Muon's mean gradient."""
    muon_scale: Literal["outputs", "longer_side"] = "outputs"
    """Muon's update grows with the square root of a matrix's outputs, or of its longer side."""
    epsilon: PositiveFloat = 1e-8
    """Added to Adam's denominator. AdaGrad's sums of squares start at this."""
    bias_correction: bool = True
    """Correct Adam's early moments. BERT's code does not."""
    weight_decay: NonNegativeFloat = 0.0
    """Decoupled, and times the rate. Reaches matrices and embeddings, never scales or biases."""
    clip: PositiveFloat | None = 1.0
    """The greatest global gradient norm. None: no clipping."""
    schedule: Literal["linear", "cosine", "constant", "inverse_sqrt"] = "linear"
    """How the rate falls after the warm-up."""
    warmup: NonNegativeFloat = 0.02
    """A linear rise from 0: a share of the budget if below 1, else a number of steps."""
    decay_start: BelowOne = 0.3
    """The share of the budget before `linear` or `cosine` decay starts; 0 is after the warm-up."""
    decay_end: PositiveShare = 1.0
    """The share of the budget at which that decay ends."""
    floor: Share = 0.0
    """The share of the peak rate that it ends at."""

    @model_validator(mode="after")
    def _check_decay(self) -> Self:
        if self.decay_start >= self.decay_end:
            raise PretraxError("optimizer.decay_start must be less than optimizer.decay_end.")
        return self


class MeshSettings(Settings):
    data: PositiveInt | None = None
    """Devices that split the rows and each hold the whole model. None: all that remain."""
    fsdp: PositiveInt | None = None
    """Devices that split the rows, the weights and the optimizer's state. None: as few as leave
    half of a device's memory for activations, or 1 if `data` is set."""
    tensor: PositiveInt = 1
    """Devices that split the heads, the feed-forward and the vocabulary."""
