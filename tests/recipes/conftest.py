import pytest
import torch

from tests.recipes.running import DOCUMENTS


@pytest.fixture(scope="session")
def pretrained(tmp_path_factory):
    """The folder of a tiny Llama, with a tied head, spare embeddings and a tokenizer of its own."""
    transformers = pytest.importorskip("transformers")
    from fusezoo.recipes.data.tokenizers import train_bpe

    folder = tmp_path_factory.mktemp("pretrained")
    backend = train_bpe(DOCUMENTS, 300).backend
    backend.add_special_tokens(["<|stop|>"])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|stop|>")
    tokenizer.chat_template = "{{ messages[0].content }}"
    tokenizer.save_pretrained(folder)
    config = transformers.LlamaConfig(
        vocab_size=384,
        hidden_size=16,
        intermediate_size=24,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=32,
        tie_word_embeddings=True,
    )
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def text(tmp_path_factory):
    """A `data.path` that is quicker to tokenize than the built-in text."""
    path = tmp_path_factory.mktemp("text") / "text.txt"
    path.write_text("\n\n".join(DOCUMENTS), encoding="utf-8")
    return f"data.path={path}"
