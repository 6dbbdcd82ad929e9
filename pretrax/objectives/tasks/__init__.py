"""Fine-tuning tasks, written as objectives so that the same trainer runs them."""

from pretrax.objectives.tasks.base import TaskObjective
from pretrax.objectives.tasks.choice import MultipleChoice
from pretrax.objectives.tasks.classification import Classification, Regression
from pretrax.objectives.tasks.responses import Responses
from pretrax.objectives.tasks.spans import Spans
from pretrax.objectives.tasks.tagging import Tagging

TASKS: dict[str, type[TaskObjective]] = {
    "classification": Classification,
    "regression": Regression,
    "choice": MultipleChoice,
    "tagging": Tagging,
    "spans": Spans,
    "responses": Responses,
}

__all__ = ["TASKS", "TaskObjective"]
