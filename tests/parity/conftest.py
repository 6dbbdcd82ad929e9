"""These tests need the `peers` extra and the Hugging Face hub. Without them they fail."""

import torch
import transformers

from pretrax.hub import limit_timeouts

limit_timeouts()  # Transformers downloads too
transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()
torch.set_num_threads(1)
