"""Text to tokens and back: by character, or by subword with the `tokenizers` library."""

import importlib.util
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import tokenizers
from tokenizers import decoders, models, pre_tokenizers, trainers

from fusezoo.recipes.errors import RecipeError, one_line

BLANK_LINE = "\n\n"
_END_TOKENS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[SEP]")


class Characters:
    def __init__(self, vocabulary: str) -> None:
        self.vocabulary = vocabulary
        self.size = len(vocabulary)
        self.opening = "\n" if "\n" in vocabulary else vocabulary[0]

    def encode(self, text: str) -> list[int]:
        if unknown := sorted(set(text) - set(self.vocabulary)):
            raise RecipeError(f"the run's text never had the characters {''.join(unknown)!r}")
        return [self.vocabulary.index(character) for character in text]

    def decode(self, tokens: Sequence[int]) -> str:
        return "".join(self.vocabulary[token] for token in tokens)

    def state(self) -> dict[str, Any]:
        return {"vocabulary": self.vocabulary}


class Subwords:
    """`opening` comes between documents, so it also starts a sample that has no prompt."""

    def __init__(self, backend: tokenizers.Tokenizer, opening: str | None = None) -> None:
        backend.no_truncation()
        backend.no_padding()
        self.backend = backend
        self.size = max(backend.get_vocab().values(), default=0) + 1
        known = (token for token in _END_TOKENS if backend.token_to_id(token) is not None)
        self.opening = opening or next(known, BLANK_LINE)

    def encode(self, text: str) -> list[int]:
        return self.encode_all([text])[0]

    def encode_all(self, texts: list[str]) -> list[list[int]]:
        try:
            encodings = self.backend.encode_batch_fast(texts, add_special_tokens=False)
        except Exception as error:  # The library has no class of its own.
            raise RecipeError(f"the tokenizer cannot encode the text: {error}") from error
        return [encoding.ids for encoding in encodings]

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self.backend.decode(list(tokens), skip_special_tokens=False))

    def state(self) -> dict[str, Any]:
        return {"tokenizer": {"definition": self.backend.to_str(), "opening": self.opening}}


Tokenizer = Characters | Subwords


def stored_tokenizer(checkpoint: Mapping[str, Any]) -> Tokenizer | None:
    """The reverse of `state`."""
    if "tokenizer" in checkpoint:
        state = checkpoint["tokenizer"]
        return Subwords(tokenizers.Tokenizer.from_str(state["definition"]), state["opening"])
    return Characters(checkpoint["vocabulary"]) if "vocabulary" in checkpoint else None


def train_bpe(texts: Iterable[str], size: int) -> Subwords:
    """Byte-level, so that it can spell any text."""
    backend = tokenizers.Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=size,
        special_tokens=[_END_TOKENS[0]],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator(texts, trainer)
    return Subwords(backend)


def load_tokenizer(name: str) -> Subwords:
    """A `tokenizer.json`, or the tokenizer of a model's folder or hub name."""
    path = os.path.expanduser(name)
    try:
        if os.path.isfile(path):
            return Subwords(tokenizers.Tokenizer.from_file(path))
        if importlib.util.find_spec("transformers"):  # It knows older files, and the end token.
            from transformers import AutoTokenizer

            loaded = AutoTokenizer.from_pretrained(path)
            if not set(loaded.get_vocab()) - set(loaded.all_special_tokens):
                raise ValueError("it has no tokenizer files")
            return Subwords(loaded.backend_tokenizer, loaded.eos_token)
        if os.path.isdir(path):
            return Subwords(tokenizers.Tokenizer.from_file(os.path.join(path, "tokenizer.json")))
        return Subwords(tokenizers.Tokenizer.from_pretrained(name))
    except Exception as error:  # Three libraries, and one raises plain Exceptions.
        raise RecipeError(
            f"data.tokenizer={name} is not char or bpe, and cannot be loaded as a file, folder "
            f"or hub name: {one_line(error)[:300]}"
        ) from error
