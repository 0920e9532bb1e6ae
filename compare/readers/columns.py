"""What a column's name says: `train/loss`, `Loss/train` and `Train Loss` are one thing."""

import re
from collections.abc import Iterable, Sequence
from typing import Literal

Split = Literal["train", "validation", "test"]

STEP = ("step", "global_step", "steps", "current_steps", "iter", "iteration")
TIME = ("wall_time", "walltime", "runtime", "relative_time", "elapsed", "timestamp", "time")

_SPLITS: dict[str, Split] = {
    "test": "test",
    **dict.fromkeys(["val", "valid", "validation", "eval", "evaluation", "dev"], "validation"),
    **dict.fromkeys(["train", "training"], "train"),
}
# Columns that are about a loss, such as `loss_scale`. `best_val_loss` starts at infinity.
_ABOUT_A_LOSS = re.compile(
    r"(^|_)best_|loss_(.+_)?(scal(e|er|ing)|weights?|coeff?|best|time|fn|func(tion)?|type|name)$"
)
# What stands in where no column is called a loss. TensorBoard's export calls any tag "Value".
_STAND_INS = ("energy", "value")


def words(name: str) -> list[str]:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()
    return re.findall(r"[^\W_]+", re.sub(r"\b(train|val|eval|test)(?=loss)", r"\1 ", spaced))


def plain(name: str) -> str:
    return "_".join(words(name))


def find(names: Iterable[str], choices: Sequence[str]) -> str | None:
    """The name that is the first of `choices`, with or without a prefix such as `trainer/`."""
    # W&B's own `_step` counts calls of its logger, so any other is preferred.
    found = [
        (name.startswith("_"), choices.index(last), len(name), name)
        for name in names
        if (last := plain(name.rpartition("/")[2])) in choices
    ]
    return min(found)[-1] if found else None


def names_a_split(name: str) -> bool:
    parts = set(words(name)) - {"loss", "losses"}
    return bool(parts) and parts <= _SPLITS.keys()


def split_of(name: str) -> Split:
    parts = words(name)
    return next((split for word, split in _SPLITS.items() if word in parts), "train")


def meaning(name: str) -> tuple[Split, str]:
    """Equal for the names that loggers give to the same quantity."""
    split = split_of(name)
    usual = {"step", "batch"} if split == "train" else {"epoch"}
    stem = "_".join(word for word in words(name) if word not in _SPLITS and word not in usual)
    return split, "loss" if stem in ("value", "losses") else stem


def is_loss(name: str) -> bool:
    text = plain(name)
    return bool(re.search(r"loss(es|\d*)(_|$)", text)) and not _ABOUT_A_LOSS.search(text)


def is_stand_in(name: str) -> bool:
    return plain(name) in _STAND_INS


def is_gradient_norm(name: str) -> bool:
    return meaning(name) == ("train", "grad_norm")


def is_wanted(name: str, metric: str | None) -> bool:
    is_metric = metric is not None and meaning(name) == meaning(metric)
    return is_metric or is_loss(name) or is_stand_in(name) or is_gradient_norm(name)
